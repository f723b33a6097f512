//! From a response to a stored result, and back.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};
use onceward_core::response::{Fields, Raw, StoredResponse as Stored};

use crate::response::body::{Body, Tail};

const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// These headers describe one connection or one moment, so they would be wrong in a replay.
const NEVER_STORED: [&str; 9] = [
    "connection",
    "date",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Which headers and trailers are stored, of those that can be.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct StoredHeaders {
    pub(crate) has_cookies: bool,
    pub(crate) only: Option<Vec<HeaderName>>,
    pub(crate) dropped: Vec<HeaderName>,
}

impl StoredHeaders {
    fn contains(&self, name: &HeaderName) -> bool {
        let describes_body =
            || ["content-", "grpc-"].iter().any(|it| name.as_str().starts_with(it));
        let is_chosen = match &self.only {
            Some(only) if only.contains(name) => true,
            _ if name == header::SET_COOKIE => self.has_cookies,
            only => only.is_none() || describes_body(),
        };
        is_chosen && !self.dropped.contains(name)
    }
}

/// Why a stored result gives no response.
pub(crate) enum NoReplay {
    /// The response could not be kept. Only this status was.
    NotStored(u16),
    Unreadable,
}

/// The stored result that the layer replays as `response`. Use it to
/// [resolve](onceward::Store::resolve) a stuck key, or to [import](onceward::Store::import) keys
/// from another system.
///
/// ```
/// use onceward::Resolution;
///
/// let response = http::Response::builder().status(201).body(r#"{"id":"ch_1"}"#)?;
/// let resolution = Resolution::Complete(onceward_http::encode_response(&response));
/// # Ok::<(), http::Error>(())
/// ```
pub fn encode_response(response: &Response<impl AsRef<[u8]>>) -> Vec<u8> {
    let all = StoredHeaders { has_cookies: true, ..StoredHeaders::default() };
    whole(response.status(), response.headers(), response.body().as_ref(), None, &all)
}

/// The response in a result that the layer has stored, for a worker that reads results. It is `None`
/// for any other result, and for a response that was too large to keep. Trailers are left out.
///
/// ```
/// use onceward_http::{decode_response, encode_response};
///
/// let stored = encode_response(&http::Response::builder().status(201).body("charged")?);
/// let response = decode_response(&stored).unwrap();
/// assert!(response.status() == 201 && response.body() == "charged");
/// # Ok::<(), http::Error>(())
/// ```
pub fn decode_response(result: &[u8]) -> Option<Response<Bytes>> {
    let mut response = replay(result).ok()?;
    response.headers_mut().remove(REPLAYED);
    Some(response.map(|body| body.data))
}

pub(crate) fn whole(
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
    trailers: Option<&HeaderMap>,
    stored: &StoredHeaders,
) -> Vec<u8> {
    Stored::Whole {
        status: status.as_u16(),
        headers: lasting(headers, stored),
        body: Raw(body),
        trailers: trailers.map(|trailers| lasting(trailers, stored)).unwrap_or_default(),
    }
    .encode()
}

/// Encodes the status of a response that cannot be kept, so that a retry does not run the handler
/// again.
pub(crate) fn status_only(status: StatusCode) -> Vec<u8> {
    Stored::StatusOnly { status: status.as_u16() }.encode()
}

fn lasting<'a>(fields: &'a HeaderMap, stored: &StoredHeaders) -> Fields<'a> {
    let is_stored = |name: &HeaderName| {
        let mut hop_by_hop = (fields.get_all(header::CONNECTION).iter())
            .flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
        !NEVER_STORED.contains(&name.as_str())
            && stored.contains(name)
            && !hop_by_hop.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
    };
    let stored = fields.iter().filter(|(name, _)| is_stored(name));
    stored.map(|(name, value)| (name.as_str(), Raw(value.as_bytes()))).collect()
}

/// A stored response as the operator's tool shows it.
pub struct StoredResponse<'a> {
    /// Its status.
    pub status: u16,
    /// Its headers, and then its trailers.
    pub fields: Vec<(&'a str, &'a [u8])>,
    /// `None` if the response could not be kept.
    pub body: Option<&'a [u8]>,
}

/// The response in a stored result, if it holds one.
pub fn read_response(bytes: &[u8]) -> Option<StoredResponse<'_>> {
    Some(match Stored::decode(bytes)? {
        Stored::Whole { status, headers, body, trailers } => {
            let fields = headers.into_iter().chain(trailers).map(|(name, Raw(it))| (name, it));
            StoredResponse { status, fields: fields.collect(), body: Some(body.0) }
        }
        Stored::StatusOnly { status } => StoredResponse { status, fields: Vec::new(), body: None },
    })
}

pub(crate) fn replay(bytes: &[u8]) -> Result<Response<Body>, NoReplay> {
    match Stored::decode(bytes) {
        Some(Stored::Whole { status, headers, body, trailers }) => {
            rebuild(status, headers, body, trailers).ok_or(NoReplay::Unreadable)
        }
        Some(Stored::StatusOnly { status }) => Err(NoReplay::NotStored(status)),
        None => Err(NoReplay::Unreadable),
    }
}

/// A replay with no headers or body.
pub(crate) fn bare(status: u16) -> Option<Response<Body>> {
    rebuild(status, Vec::new(), Raw(&[]), Vec::new())
}

fn rebuild(
    status: u16,
    headers: Fields<'_>,
    Raw(body): Raw<'_>,
    trailers: Fields<'_>,
) -> Option<Response<Body>> {
    let tail =
        if trailers.is_empty() { Tail::Nothing } else { Tail::Trailers(map(trailers)?.into()) };
    let mut response = Response::new(Body { data: Bytes::copy_from_slice(body), tail });
    *response.status_mut() = StatusCode::from_u16(status).ok()?;
    *response.headers_mut() = map(headers)?;
    response.headers_mut().try_insert(REPLAYED, HeaderValue::from_static("true")).ok()?;
    Some(response)
}

fn map(fields: Fields<'_>) -> Option<HeaderMap> {
    let mut map = HeaderMap::new();
    for (name, Raw(value)) in fields {
        let value = HeaderValue::from_bytes(value).ok()?;
        map.try_append(HeaderName::try_from(name).ok()?, value).ok()?;
    }
    Some(map)
}
