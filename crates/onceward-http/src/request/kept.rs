//! A request as it is stored for the layer's reconciler. docs/format.md spells the encoding out.

use bytes::Bytes;
use http::header::{self, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Request, Version};
use onceward_core::codec;
use onceward_core::response::{Fields, KEPT_REQUEST_MAGIC, Raw};
use serde::{Deserialize, Serialize};

use crate::request::uri::original_uri;

/// A handler needs these to read the body and to answer. Any other may be a credential.
const ALWAYS_KEPT: [HeaderName; 6] = [
    header::ACCEPT,
    header::ACCEPT_LANGUAGE,
    header::CONTENT_ENCODING,
    header::CONTENT_LENGTH,
    header::CONTENT_TYPE,
    header::HOST,
];
const CREDENTIALS: [HeaderName; 3] =
    [header::AUTHORIZATION, header::COOKIE, header::PROXY_AUTHORIZATION];

#[derive(Serialize, Deserialize)]
pub(crate) struct KeptRequest<'a> {
    pub(crate) is_webhook: bool,
    /// With `key_prefix`, it tells the layer that holds the key from others on the same route.
    pub(crate) key_header: &'a str,
    pub(crate) key_prefix: Option<&'a str>,
    pub(crate) method: &'a str,
    /// The path and the query.
    pub(crate) target: &'a str,
    pub(crate) headers: Fields<'a>,
    pub(crate) body: Raw<'a>,
}

/// The path and the query that the client sent. An authority may hold a password.
pub(crate) fn target_of(parts: &Parts) -> &str {
    original_uri(parts).unwrap_or(&parts.uri).path_and_query().map_or("/", |it| it.as_str())
}

/// `named` are kept whatever they hold. `meaningful` are kept unless they are known as credentials.
pub(crate) fn headers_of<'a>(
    parts: &'a Parts,
    named: &[HeaderName],
    meaningful: impl Fn(&HeaderName) -> bool,
) -> Fields<'a> {
    let is_kept = |(name, value): &(&HeaderName, &HeaderValue)| {
        let is_secret = CREDENTIALS.contains(name) || value.is_sensitive();
        named.contains(name) || ALWAYS_KEPT.contains(name) || meaningful(name) && !is_secret
    };
    let kept = parts.headers.iter().filter(is_kept);
    let mut fields = Vec::from_iter(kept.map(|(name, it)| (name.as_str(), Raw(it.as_bytes()))));
    if parts.version >= Version::HTTP_2 && !parts.headers.contains_key(header::HOST) {
        let host = parts.uri.authority().and_then(|it| it.as_str().rsplit('@').next());
        fields.extend(host.map(|host| ("host", Raw(host.as_bytes()))));
    }
    fields
}

impl<'a> KeptRequest<'a> {
    pub(crate) fn decode(stored: &'a [u8]) -> Option<Self> {
        codec::decode(stored.strip_prefix(KEPT_REQUEST_MAGIC)?).ok()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut stored = KEPT_REQUEST_MAGIC.to_vec();
        codec::encode_into(self, &mut stored);
        stored
    }

    pub(crate) fn to_request(&self) -> http::Result<Request<Bytes>> {
        let request = Request::builder().method(self.method).uri(self.target);
        let headers = self.headers.iter();
        let request = headers.fold(request, |request, (name, Raw(it))| request.header(*name, *it));
        request.body(Bytes::copy_from_slice(self.body.0))
    }
}
