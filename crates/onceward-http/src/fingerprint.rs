//! What makes two requests the same. The encoding is frozen: stored keys depend on it.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use onceward::{Fingerprint, FingerprintBuilder};
use onceward_core::json::{self, NullMembers};

/// The layer's default fingerprint, for use in a [hook](crate::IdempotencyLayer::fingerprint).
///
/// It covers the method, the path, the query and the body. In a JSON body, the order of members,
/// whitespace and escapes do not count, and numbers are compared exactly. In a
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
    with_fields(parts, body, &|_| true)
}

pub(crate) fn with_fields(
    parts: &Parts,
    body: &[u8],
    counts: &dyn Fn(&str) -> bool,
) -> Fingerprint {
    let uri = &parts.uri;
    // A nested router strips its prefix, which may hold the id of what is charged.
    #[cfg(feature = "axum")]
    let uri = parts.extensions.get::<axum::extract::OriginalUri>().map_or(uri, |whole| &whole.0);
    let head = (Fingerprint::builder().part("onceward-http 1").part(parts.method.as_str()))
        .part(uri.path())
        .part(uri.query().unwrap_or_default());

    let content_type = parts.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let content_type = content_type.unwrap_or_default();
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let suffix = || media_type.rsplit_once('+').map_or("", |(_, suffix)| suffix);
    let understood = if media_type.eq_ignore_ascii_case("application/json")
        || suffix().eq_ignore_ascii_case("json")
    {
        json::canonical_with(body, NullMembers::Keep, counts)
            .map(|canonical| head.clone().part("json").part(canonical))
    } else if media_type.eq_ignore_ascii_case("multipart/form-data") {
        // The whole body is at hand, so the parser never waits.
        multipart(head.clone().part("multipart"), content_type, body, counts)
            .now_or_never()
            .and_then(Result::ok)
    } else {
        None
    };
    understood.unwrap_or_else(|| head.part("bytes").part(body)).finish()
}

async fn multipart(
    mut fingerprint: FingerprintBuilder,
    content_type: &str,
    body: &[u8],
    counts: &dyn Fn(&str) -> bool,
) -> multer::Result<FingerprintBuilder> {
    let whole = stream::iter([Ok::<_, Infallible>(Bytes::copy_from_slice(body))]);
    let mut form = multer::Multipart::new(whole, multer::parse_boundary(content_type)?);
    while let Some(field) = form.next_field().await? {
        if !field.name().is_none_or(counts) {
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
