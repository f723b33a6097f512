use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, request, response};
use onceward::{Fingerprint, Store};

use crate::background::Background;
use crate::stored::Cookies;
use crate::{Disposition, Idempotency, fingerprint};

type OnRequest<T> = Arc<dyn Fn(&request::Parts) -> T + Send + Sync>;
type Fingerprinter = Arc<dyn Fn(&request::Parts, &[u8]) -> Fingerprint + Send + Sync>;
type Classifier = Arc<dyn Fn(&response::Parts) -> Disposition + Send + Sync>;

/// Makes a service's POST and PATCH requests safe to retry. See the [crate](crate) for the rules.
///
/// ```
/// use std::time::Duration;
/// use onceward_http::IdempotencyLayer;
///
/// #[derive(Clone)]
/// struct Account(String); // put there by your authentication layer
///
/// let store = onceward::Store::in_memory()?;
/// let layer = IdempotencyLayer::new(store, |parts| Some(parts.extensions.get::<Account>()?.0.clone()))
///     .wait(Duration::from_secs(5))
///     .key_optional_if(|parts| parts.uri.path() == "/search")
///     .documentation_url("https://api.example.com/docs/idempotency");
/// let app: axum::Router = axum::Router::new().layer(layer);
/// # Ok::<(), onceward::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct IdempotencyLayer(Arc<Settings>);

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) store: Store,
    pub(crate) tenant: OnRequest<Option<String>>,
    pub(crate) methods: Vec<Method>,
    pub(crate) header: HeaderName,
    pub(crate) key_length_max: usize,
    pub(crate) key_optional: OnRequest<bool>,
    pub(crate) fingerprint: Option<Fingerprinter>,
    /// Whether the hook replaces the default fingerprint, and does not only choose its fields.
    pub(crate) has_own_fingerprint: bool,
    pub(crate) classify: Option<Classifier>,
    pub(crate) wait: Duration,
    pub(crate) ttl: Option<Duration>,
    pub(crate) lease: Option<Duration>,
    pub(crate) resume: bool,
    pub(crate) request_bytes_max: usize,
    pub(crate) response_bytes_max: usize,
    pub(crate) cookies: Cookies,
    pub(crate) background: Arc<Background>,
    pub(crate) background_bytes_max: usize,
    pub(crate) documentation_url: String,
    pub(crate) challenge: HeaderValue,
}

impl Settings {
    /// Whether both would treat a key alike, so that one of them can act for both.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        let rules = |it: &Self| {
            let hooks = [
                it.fingerprint.as_ref().map(|hook| Arc::as_ptr(hook).addr()),
                it.classify.as_ref().map(|hook| Arc::as_ptr(hook).addr()),
            ];
            let sizes = [it.request_bytes_max, it.response_bytes_max];
            (hooks, sizes, it.wait, it.ttl, it.lease, it.resume, it.cookies)
        };
        onceward::internal::is_same_store(&self.store, &other.store) && rules(self) == rules(other)
    }
}

impl IdempotencyLayer {
    /// `tenant` names the account that a request's key belongs to. Take it from the request's
    /// verified credentials: whoever can name a tenant can replay its responses. `None` gives 401.
    pub fn new(
        store: Store,
        tenant: impl Fn(&request::Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Settings {
            store,
            tenant: Arc::new(tenant),
            methods: vec![Method::POST, Method::PATCH],
            header: HeaderName::from_static("idempotency-key"),
            key_length_max: 255,
            key_optional: Arc::new(|_| false),
            fingerprint: None,
            has_own_fingerprint: false,
            classify: None,
            wait: Duration::ZERO,
            ttl: None,
            lease: None,
            resume: false,
            request_bytes_max: 2 << 20,
            response_bytes_max: usize::MAX,
            cookies: Cookies::Dropped,
            background: Background::new().into(),
            background_bytes_max: 128 << 20,
            documentation_url: "/docs/idempotency".into(),
            challenge: HeaderValue::from_static("Bearer"),
        }))
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// The methods that take a key, in place of POST and PATCH.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.with(|settings| settings.methods = methods.into_iter().collect())
    }

    /// The header that carries the key, in place of `Idempotency-Key`.
    pub fn header(self, header: HeaderName) -> Self {
        self.with(|settings| settings.header = header)
    }

    /// The longest key, in place of 255 characters. The store's own limit holds too.
    pub fn max_key_length(self, characters: usize) -> Self {
        self.with(|settings| settings.key_length_max = characters)
    }

    /// Lets requests without a key pass through, unprotected, where they would get 400.
    pub fn key_optional(self) -> Self {
        self.key_optional_if(|_| true)
    }

    /// [`key_optional`](Self::key_optional) for some routes.
    pub fn key_optional_if(
        self,
        optional: impl Fn(&request::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.key_optional = Arc::new(optional))
    }

    /// Supplies the whole fingerprint from a request and its body, in place of
    /// [`request_fingerprint`](crate::request_fingerprint). It may be called more than once.
    pub fn fingerprint(
        self,
        fingerprint: impl Fn(&request::Parts, &[u8]) -> Fingerprint + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| {
            settings.fingerprint = Some(Arc::new(fingerprint));
            settings.has_own_fingerprint = true;
        })
    }

    /// Selects, by name, the top-level JSON members and multipart fields that count in the default
    /// fingerprint. For example, `|name| name != "sent_at"`.
    pub fn fingerprint_fields(self, counts: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.fingerprint(move |parts, body| fingerprint::with_fields(parts, body, &counts))
            .with(|settings| settings.has_own_fingerprint = false)
    }

    /// Decides what responses mean for their keys, in place of [`Disposition::of`]. A
    /// [`Disposition`] in a response's extensions overrides it.
    pub fn classify(
        self,
        classify: impl Fn(&response::Parts) -> Disposition + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.classify = Some(Arc::new(classify)))
    }

    /// Has a duplicate wait this long for the first request's response before it gets 409.
    pub fn wait(self, wait: Duration) -> Self {
        self.with(|settings| settings.wait = wait)
    }

    /// How long responses are kept, in place of the tenant's TTL.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.with(|settings| settings.ttl = Some(ttl))
    }

    /// Treats a handler as vanished after this long. See [`onceward::ClaimOp::lease`].
    pub fn lease(self, lease: Duration) -> Self {
        self.with(|settings| settings.lease = Some(lease))
    }

    /// Runs the handler for a retry after a crash or a panic, where the default is 500. Only for
    /// handlers that read their [`onceward::Attempt`] and find out what the earlier one did.
    pub fn resume(self) -> Self {
        self.with(|settings| settings.resume = true)
    }

    /// The largest request body, in place of 2 MiB. It is held in memory.
    pub fn max_request_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.request_bytes_max = bytes)
    }

    /// The largest response body that is stored. The store's own limit, which has room for a body
    /// of 1 MiB by default, holds too. A larger response reaches the first client only.
    pub fn max_response_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.response_bytes_max = bytes)
    }

    /// Limits the handlers that go on after their clients have left, in place of 128 MiB. Each
    /// counts as its request body plus the size of recent responses, and as 16 KiB at least. At the
    /// limit new keys get 503, while replays go on.
    pub fn max_background_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.background_bytes_max = bytes)
    }

    /// The `WWW-Authenticate` header of the layer's 401, in place of `Bearer`.
    pub fn www_authenticate(self, challenge: HeaderValue) -> Self {
        self.with(|settings| settings.challenge = challenge)
    }

    /// Stores and replays `Set-Cookie`, which is left out by default.
    pub fn replay_cookies(self) -> Self {
        self.with(|settings| settings.cookies = Cookies::Stored)
    }

    /// Where the service documents its keys, in place of `/docs/idempotency`. Each problem's `type`
    /// is this URL with a fragment.
    pub fn documentation_url(self, url: impl Into<String>) -> Self {
        self.with(|settings| settings.documentation_url = url.into())
    }
}

impl<S> tower_layer::Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Idempotency<S> {
        Idempotency { inner, settings: self.0.clone() }
    }
}

impl fmt::Debug for IdempotencyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyLayer").finish_non_exhaustive()
    }
}
