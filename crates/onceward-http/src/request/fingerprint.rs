//! What makes two requests the same. The encoding is frozen: stored keys depend on it.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::HeaderName;
use http::header::HOST;
use http::request::Parts;
use onceward::{Fingerprint, FingerprintBuilder};
use onceward_core::json::{self, NullMembers};

use crate::request::canonical::{self, ContentType};
use crate::request::fields::Fields;
use crate::request::uri::{format_1_uri, original_uri};

const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data";

/// In a request's extensions, it asks for the fingerprint of format 1. That took the query and
/// forms byte for byte, and left out the media type.
#[derive(Clone)]
pub(crate) struct Format1;

/// The layer's default fingerprint, for use in a [hook](crate::IdempotencyLayer::fingerprint).
///
/// It covers the method, the path, the query, the media type and the body. In a JSON body, the
/// order of members, whitespace and escapes do not count, and numbers are compared exactly. In a
/// query or a form, percent-encoding and the order of different names do not count. In a
/// `multipart/form-data` body, the boundary does not count.
///
/// ```
/// use onceward_http::request_fingerprint;
///
/// let request = http::Request::post("/charges").header("content-type", "application/json");
/// let (parts, ()) = request.body(())?.into_parts();
/// let of = |body: &str| request_fingerprint(&parts, body.as_bytes());
/// assert_eq!(of(r#"{"a":1,"b":2}"#), of(r#"{ "b": 2, "a": 1 }"#));
/// assert_ne!(of("9007199254740992"), of("9007199254740993"));
/// # Ok::<(), http::Error>(())
/// ```
pub fn request_fingerprint(parts: &Parts, body: &[u8]) -> Fingerprint {
    with_fields(parts, body, &Fields::All)
}

/// Adds the values of some headers to a fingerprint.
pub(crate) fn with_headers(
    fingerprint: Fingerprint,
    parts: &Parts,
    names: &[HeaderName],
) -> Fingerprint {
    if names.is_empty() {
        return fingerprint;
    }
    let mut all =
        Fingerprint::builder().part("onceward-http headers").part(fingerprint.to_string());
    for name in names {
        let mut values =
            Vec::from_iter(parts.headers.get_all(name).iter().map(|it| it.as_bytes().to_vec()));
        if name == HOST {
            values = parts.uri.authority().map_or(values, |host| vec![host.as_str().into()]);
            values.iter_mut().for_each(|host| host.make_ascii_lowercase());
        }
        all = all.part(name).part((values.len() as u64).to_le_bytes());
        all = values.into_iter().fold(all, FingerprintBuilder::part);
    }
    all.finish()
}

pub(crate) fn with_fields(parts: &Parts, body: &[u8], fields: &Fields) -> Fingerprint {
    let (is_format_1, content_type) =
        (parts.extensions.get::<Format1>().is_some(), ContentType::of(parts));
    let uri = if is_format_1 { format_1_uri(parts) } else { original_uri(parts) };
    let uri = uri.unwrap_or(&parts.uri);
    let (query, body) = match fields {
        Fields::PathOnly => ("", &[][..]),
        _ => (uri.query().unwrap_or_default(), body),
    };
    let head = (Fingerprint::builder().part("onceward-http 1").part(parts.method.as_str()))
        .part(uri.path())
        .part(if is_format_1 {
            query.into()
        } else {
            canonical::form(query.as_bytes(), &Fields::All)
        });
    // Each way to read a body has a usual media type. That type is left out of the hash, so that a
    // request which has it keeps the fingerprint that format 1 gave it.
    let read_as = |way: &str, implied_type: &str| {
        let counted = (!is_format_1 && !body.is_empty()).then(|| content_type.canonical());
        match counted.filter(|counted| counted != implied_type) {
            Some(counted) => head.clone().part("type").part(counted).part(way),
            None => head.clone().part(way),
        }
    };
    let understood = if matches!(fields, Fields::PathOnly) {
        None
    } else if content_type.is_json() {
        let counts: json::Selector<'_> = &|path| fields.counts_json(path);
        let counts = (!matches!(fields, Fields::All)).then_some(counts);
        json::canonical_with(body, NullMembers::Keep, counts)
            .map(|canonical| read_as("json", "application/json").part(canonical))
    } else if content_type.is(MULTIPART) {
        // The whole body is at hand, so the parser never waits.
        multipart(read_as("multipart", MULTIPART), content_type.text, body, fields)
            .now_or_never()
            .and_then(Result::ok)
    } else if content_type.is(FORM) && !is_format_1 && !body.is_empty() {
        Some(read_as("form", FORM).part(canonical::form(body, fields)))
    } else {
        None
    };
    understood.unwrap_or_else(|| read_as("bytes", "text/plain").part(body)).finish()
}

async fn multipart(
    mut fingerprint: FingerprintBuilder,
    content_type: &str,
    body: &[u8],
    fields: &Fields,
) -> multer::Result<FingerprintBuilder> {
    let whole = stream::iter([Ok::<_, Infallible>(Bytes::copy_from_slice(body))]);
    let mut form = multer::Multipart::new(whole, multer::parse_boundary(content_type)?);
    while let Some(field) = form.next_field().await? {
        if !field.name().is_none_or(|name| fields.counts_form(name)) {
            continue;
        }
        let mut headers: Vec<_> = field.headers().iter().collect();
        headers.sort_by_key(|(name, _)| name.as_str());
        fingerprint = fingerprint.part((headers.len() as u64).to_le_bytes());
        for (name, value) in headers {
            fingerprint = fingerprint.part(name).part(value);
        }
        fingerprint = fingerprint.part(field.bytes().await?);
    }
    Ok(fingerprint)
}
