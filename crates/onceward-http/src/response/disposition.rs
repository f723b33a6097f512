//! What a handler's response means for its key.

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::{StatusCode, request};
use onceward_core::rules::{Conclusion, Report};
use serde::de::IgnoredAny;

use crate::request::canonical::ContentType;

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
    /// Leave it to the layer, which knows more than the status: see [`of`](Self::of).
    Infer,
}

impl Disposition {
    /// What the status alone says: `Complete` for a 2xx, and otherwise `Infer`.
    ///
    /// A status is weak evidence, because a handler may pass on the answer of a service that it
    /// called after its own effect. So the layer also looks at whether the handler ever waited, and
    /// at its steps. The first row that fits decides:
    ///
    /// | response | the key |
    /// |---|---|
    /// | any error, while a step has begun and not ended | is in doubt |
    /// | 307, 308, 405, 411, 413, 414, 415, 417, 421, 426, 428, 431, or 400 or 422 for JSON that does not parse, from a service that never waited | is released |
    /// | 401, 407, 425, 429 or 503 from a service that never waited | is [turned away](onceward::Status::TurnedAway) |
    /// | any of those after a wait; 408 and 504 | is in doubt |
    /// | another 5xx, if the key has a recovery point, a step or a stored request, or the layer resumes | is in doubt |
    /// | another 4xx or 5xx | has failed |
    /// | the rest | is complete |
    pub fn of(status: StatusCode) -> Self {
        if status.is_success() { Self::Complete } else { Self::Infer }
    }

    /// Returns `None` if `rules::conclude` is to decide.
    pub(crate) fn conclusion(self) -> Option<Conclusion> {
        match self {
            Self::Complete => Some(Conclusion::Completed),
            Self::Fail => Some(Conclusion::Failed),
            Self::Release => Some(Conclusion::Released),
            Self::Abandon => Some(Conclusion::InDoubt),
            Self::Infer => None,
        }
    }
}

pub(crate) fn report_of(status: StatusCode) -> Report {
    match status.as_u16() {
        307 | 308 | 405 | 411 | 413..=415 | 417 | 421 | 426 | 428 | 431 => Report::Rejected,
        401 | 407 | 425 | 429 | 503 => Report::NotAdmitted,
        408 | 504 => Report::TimedOut,
        500.. => Report::ServerError,
        400.. => Report::Refused,
        _ => Report::Success,
    }
}

/// What the layer knows about a handler's run, beside its status.
pub(crate) struct Observed {
    /// The request's body, if it claims to be uncompressed JSON.
    json: Option<Bytes>,
    /// Whether the handler's future was ever pending. If not, it cannot have called another service
    /// or have been cut off by a time-out.
    pub(crate) has_waited: bool,
}

impl Observed {
    pub(crate) fn of_request(parts: &request::Parts, body: &Bytes) -> Self {
        let is_json =
            ContentType::of(parts).is_json() && !parts.headers.contains_key(CONTENT_ENCODING);
        Self { json: is_json.then(|| body.clone()), has_waited: false }
    }

    pub(crate) fn report(&self, status: StatusCode) -> Report {
        match status.as_u16() {
            // 422 counts too, because a streaming parser may report a wrong type before it reaches
            // the bad syntax.
            400 | 422 if self.is_malformed_json() => Report::Rejected,
            _ => report_of(status),
        }
    }

    /// To a webhook's sender only a 2xx is a success, and a 404 is a wrong address.
    pub(crate) fn report_to_sender(&self, status: StatusCode) -> Report {
        match self.report(status) {
            Report::Success if !status.is_success() => Report::Refused,
            _ if status == StatusCode::NOT_FOUND => Report::Rejected,
            report => report,
        }
    }

    /// An empty body and a byte order mark do not count as malformed, because a handler may accept
    /// them and do its work.
    fn is_malformed_json(&self) -> bool {
        let Some(json) = &self.json else { return false };
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json).trim_ascii();
        !json.is_empty() && serde_json::from_slice::<IgnoredAny>(json).is_err()
    }
}
