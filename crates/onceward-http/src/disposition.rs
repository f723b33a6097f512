use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::{StatusCode, request};
use serde::de::IgnoredAny;

use crate::canonical::ContentType;

/// What a handler's response means for its key.
///
/// To decide for one response, put a value in its extensions. To decide for all, see
/// [`IdempotencyLayer::classify`](crate::IdempotencyLayer::classify).
///
/// ```
/// use axum::{Extension, http::StatusCode, response::IntoResponse};
/// use onceward_http::Disposition;
///
/// // Nothing was done, so the client may mend the request and keep its key.
/// let invalid = (StatusCode::BAD_REQUEST, Extension(Disposition::Release), "no amount");
/// assert_eq!(invalid.into_response().extensions().get(), Some(&Disposition::Release));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Disposition {
    /// Store it as a success, and replay it.
    Complete,
    /// Store it as a final refusal, and replay it.
    Fail,
    /// Nothing happened: store nothing, and let a retry run the handler.
    Release,
    /// The outcome is unknown: store nothing, and treat a retry as one after a crash.
    Abandon,
}

impl Disposition {
    /// What the status alone says.
    ///
    /// | status | disposition | why |
    /// |---|---|---|
    /// | 307, 308, 401, 405, 407, 411, 413, 414, 415, 417, 421, 425, 426, 428, 429, 431 | `Release` | The request was turned away unread. |
    /// | 408, 503, 504 | `Abandon` | A time-out answers so, after it cut the handler off. |
    /// | other 4xx and 5xx | `Fail` | |
    /// | the rest | `Complete` | |
    ///
    /// Unless it is given a classifier, the layer also releases the key after a 400 or 422 for JSON
    /// that does not parse, and after a 503 from a service that waited for nothing.
    pub fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            307
            | 308
            | 401
            | 405
            | 407
            | 411
            | 413..=415
            | 417
            | 421
            | 425
            | 426
            | 428
            | 429
            | 431 => Self::Release,
            408 | 503 | 504 => Self::Abandon,
            400.. => Self::Fail,
            _ => Self::Complete,
        }
    }
}

/// What the layer knows about a handler's run, beside its status.
pub(crate) struct Observed {
    /// The request's body, if it claims to be uncompressed JSON.
    json: Option<Bytes>,
    /// A service that never waited cannot have been cut off by a time-out.
    pub(crate) waited: bool,
}

impl Observed {
    pub(crate) fn of_request(parts: &request::Parts, body: &Bytes) -> Self {
        let is_json =
            ContentType::of(parts).is_json() && !parts.headers.contains_key(CONTENT_ENCODING);
        Self { json: is_json.then(|| body.clone()), waited: false }
    }

    pub(crate) fn disposition(&self, status: StatusCode) -> Disposition {
        match status {
            StatusCode::SERVICE_UNAVAILABLE if !self.waited => Disposition::Release,
            // A parser that reads as it goes may find a wrong type before it finds the bad syntax.
            StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY
                if self.is_malformed_json() =>
            {
                Disposition::Release
            }
            _ => Disposition::of(status),
        }
    }

    /// A handler may ignore an empty body or skip a byte order mark, and go on to do its work.
    fn is_malformed_json(&self) -> bool {
        let Some(json) = &self.json else { return false };
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json).trim_ascii();
        !json.is_empty() && serde_json::from_slice::<IgnoredAny>(json).is_err()
    }
}
