//! The values of a layer's options, and their defaults.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Response, request, response};
use onceward::{Fingerprint, Store};
use onceward_core::ResultForm;
use onceward_core::response::Raw;
use onceward_core::rules::Takeover;

use crate::exchange::background::Background;
use crate::request::fields::Fields;
use crate::request::kept::{self, KeptRequest};
use crate::response::body::BoxError;
use crate::response::disposition::Disposition;
use crate::response::problem::Problem;
use crate::response::stored::StoredHeaders;

type OnRequest<T> = Arc<dyn Fn(&request::Parts) -> T + Send + Sync>;
type OnBody<T> = Arc<dyn Fn(&request::Parts, &[u8]) -> T + Send + Sync>;
type Classifier = Arc<dyn Fn(&response::Parts) -> Disposition + Send + Sync>;
type Redactor = Arc<dyn Fn(&mut Response<Bytes>) -> Result<(), BoxError> + Send + Sync>;
type Renderer = Arc<dyn Fn(&Problem, &mut Response<Bytes>) + Send + Sync>;

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http,
    /// Any answer but a success makes the sender deliver again.
    Webhook,
    Grpc(GrpcMethods),
}

/// The calls of a gRPC server, by their paths.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct GrpcMethods {
    /// The unary methods that take a key.
    pub(crate) protected: Vec<String>,
    /// The methods and the whole services whose calls pass unprotected although they have a key.
    pub(crate) passing: Vec<String>,
}

impl GrpcMethods {
    pub(crate) fn lets_pass(&self, path: &str) -> bool {
        let service = path.rsplit_once('/').map(|(service, _)| service);
        self.passing.iter().any(|passing| passing == path || Some(passing.as_str()) == service)
    }
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) store: Store,
    pub(crate) protocol: Protocol,
    pub(crate) tenant: OnRequest<Option<String>>,
    pub(crate) methods: Vec<Method>,
    /// Requests with these methods are protected if they have a key, and pass through if not.
    pub(crate) methods_with_optional_key: Vec<Method>,
    pub(crate) header: HeaderName,
    /// Another name for `header`.
    pub(crate) header_alias: Option<HeaderName>,
    /// If this hook is set, it finds the key and `header` is not read.
    pub(crate) key_from: Option<OnBody<Result<Option<String>, BoxError>>>,
    pub(crate) key_prefix: Option<String>,
    pub(crate) key_length_max: usize,
    pub(crate) key_optional: OnRequest<bool>,
    /// If this hook is set, it makes the fingerprint and `fields` is not used.
    pub(crate) fingerprint: Option<OnBody<Fingerprint>>,
    pub(crate) fields: Fields,
    pub(crate) fingerprint_headers: Vec<HeaderName>,
    pub(crate) store_request: Option<OnBody<Vec<u8>>>,
    /// If set, requests are kept for the layer's reconciler, with these further headers.
    pub(crate) kept_headers: Option<Vec<HeaderName>>,
    /// Whether a webhook is answered before its handler runs.
    pub(crate) answers_first: bool,
    /// A webhook's sender, which is its one tenant.
    pub(crate) sender: Option<String>,
    pub(crate) may_run_unprotected: Option<OnRequest<bool>>,
    pub(crate) classify: Option<Classifier>,
    pub(crate) redact: Option<Redactor>,
    pub(crate) render: Option<Renderer>,
    pub(crate) wait: Duration,
    pub(crate) ttl: Option<Duration>,
    pub(crate) lease: Option<Duration>,
    pub(crate) resume: bool,
    pub(crate) request_bytes_max: usize,
    pub(crate) response_bytes_max: usize,
    pub(crate) stored_headers: StoredHeaders,
    pub(crate) background: Arc<Background>,
    pub(crate) background_bytes_max: usize,
    pub(crate) documentation_url: String,
    pub(crate) challenge: HeaderValue,
}

impl Settings {
    pub(crate) fn new(store: Store, tenant: OnRequest<Option<String>>) -> Self {
        Self {
            store,
            protocol: Protocol::Http,
            tenant,
            methods: vec![Method::POST, Method::PATCH],
            methods_with_optional_key: vec![Method::PUT, Method::DELETE],
            header: HeaderName::from_static("idempotency-key"),
            header_alias: None,
            key_from: None,
            key_prefix: None,
            key_length_max: 255,
            key_optional: Arc::new(|_| false),
            fingerprint: None,
            fields: Fields::All,
            fingerprint_headers: Vec::new(),
            store_request: None,
            kept_headers: None,
            answers_first: false,
            sender: None,
            may_run_unprotected: None,
            classify: None,
            redact: None,
            render: None,
            wait: Duration::ZERO,
            ttl: None,
            lease: None,
            resume: false,
            request_bytes_max: 2 << 20,
            response_bytes_max: usize::MAX,
            stored_headers: StoredHeaders::default(),
            background: Background::new().into(),
            background_bytes_max: 128 << 20,
            documentation_url: "/docs/idempotency".into(),
            challenge: HeaderValue::from_static("Bearer"),
        }
    }

    /// What is stored with a request's claim.
    pub(crate) fn request_to_store(&self, parts: &request::Parts, body: &[u8]) -> Option<Vec<u8>> {
        let Some(named) = &self.kept_headers else {
            return self.store_request.as_ref().map(|hook| hook(parts, body));
        };
        let is_meaningful = |name: &HeaderName| {
            *name == self.header
                || self.header_alias.as_ref() == Some(name)
                || self.fingerprint_headers.contains(name)
        };
        let request = KeptRequest {
            is_webhook: self.protocol == Protocol::Webhook,
            key_header: self.key_header(),
            key_prefix: self.key_prefix.as_deref(),
            method: parts.method.as_str(),
            target: kept::target_of(parts),
            headers: kept::headers_of(parts, named, is_meaningful),
            body: Raw(body),
        };
        Some(request.encode())
    }

    /// It is empty if a hook finds the key.
    fn key_header(&self) -> &str {
        if self.key_from.is_some() { "" } else { self.header.as_str() }
    }

    /// Whether this layer is the one that has kept the request.
    pub(crate) fn has_kept(&self, request: &KeptRequest<'_>) -> bool {
        let own =
            (self.protocol == Protocol::Webhook, self.key_header(), self.key_prefix.as_deref());
        self.kept_headers.is_some()
            && own == (request.is_webhook, request.key_header, request.key_prefix)
    }

    pub(crate) fn result_form(&self) -> ResultForm {
        if matches!(self.protocol, Protocol::Grpc(_)) { ResultForm::Grpc } else { ResultForm::Http }
    }

    pub(crate) fn takeover(&self) -> Takeover {
        match (&self.protocol, self.resume) {
            (Protocol::Webhook, true) => Takeover::RedeliveredOrInDoubt,
            (Protocol::Webhook, false) => Takeover::Redelivered,
            (_, true) => Takeover::Always,
            (_, false) => Takeover::Never,
        }
    }

    /// Whether both would treat a key alike, so that one of them can act for both.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        let rules = |it: &Self| {
            let hooks = [
                it.fingerprint.as_ref().map(|hook| Arc::as_ptr(hook).addr()),
                it.classify.as_ref().map(|hook| Arc::as_ptr(hook).addr()),
                it.store_request.as_ref().map(|hook| Arc::as_ptr(hook).addr()),
                it.redact.as_ref().map(|hook| Arc::as_ptr(hook).addr()),
            ];
            let sizes = [it.request_bytes_max, it.response_bytes_max];
            (hooks, sizes, it.wait, it.ttl, it.lease, it.resume, it.answers_first)
        };
        onceward::internal::is_same_store(&self.store, &other.store)
            && rules(self) == rules(other)
            && self.protocol == other.protocol
            && self.kept_headers == other.kept_headers
            && self.fields == other.fields
            && self.fingerprint_headers == other.fingerprint_headers
            && self.stored_headers == other.stored_headers
    }
}
