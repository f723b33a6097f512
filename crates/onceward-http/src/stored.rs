//! A response as a stored result. docs/format.md spells the encoding out.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};
use onceward_core::codec;
use serde::{Deserialize, Serialize, Serializer};

use crate::body::{Body, Tail};

const MAGIC: &[u8] = b"OWH1";
const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// They describe one connection or one moment.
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
    /// With the status that it had.
    TooLarge(u16),
    Unreadable,
}

/// Bytes as one run, where serde would write a slice byte by byte.
#[derive(Deserialize)]
struct Raw<'a>(&'a [u8]);

impl Serialize for Raw<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

type Fields<'a> = Vec<(&'a str, Raw<'a>)>;

#[derive(Serialize, Deserialize)]
enum Stored<'a> {
    Whole {
        status: u16,
        #[serde(borrow)]
        headers: Fields<'a>,
        body: Raw<'a>,
        trailers: Fields<'a>,
    },
    TooLarge {
        status: u16,
    },
}

impl<'a> Stored<'a> {
    fn decode(bytes: &'a [u8]) -> Option<Self> {
        codec::decode(bytes.strip_prefix(MAGIC)?).ok()
    }

    fn encode(&self) -> Vec<u8> {
        let body_bytes = if let Self::Whole { body, .. } = self { body.0.len() } else { 0 };
        let mut bytes = Vec::with_capacity(body_bytes + 256);
        bytes.extend(MAGIC);
        codec::encode_into(self, &mut bytes);
        bytes
    }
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

/// Stands in for a response, so that a retry does not run the handler again.
pub(crate) fn too_large(status: StatusCode) -> Vec<u8> {
    Stored::TooLarge { status: status.as_u16() }.encode()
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
    /// `None` if the response was too large to keep.
    pub body: Option<&'a [u8]>,
}

/// The response in a stored result, if it holds one.
pub fn read_response(bytes: &[u8]) -> Option<StoredResponse<'_>> {
    Some(match Stored::decode(bytes)? {
        Stored::Whole { status, headers, body, trailers } => {
            let fields = headers.into_iter().chain(trailers).map(|(name, Raw(it))| (name, it));
            StoredResponse { status, fields: fields.collect(), body: Some(body.0) }
        }
        Stored::TooLarge { status } => StoredResponse { status, fields: Vec::new(), body: None },
    })
}

pub(crate) fn replay(bytes: &[u8]) -> Result<Response<Body>, NoReplay> {
    match Stored::decode(bytes) {
        Some(Stored::Whole { status, headers, body, trailers }) => {
            rebuild(status, headers, body, trailers).ok_or(NoReplay::Unreadable)
        }
        Some(Stored::TooLarge { status }) => Err(NoReplay::TooLarge(status)),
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
