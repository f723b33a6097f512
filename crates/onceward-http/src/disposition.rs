use http::StatusCode;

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
    /// The default: 401, 408, 425, 429 and 503 release the key, other 4xx and 5xx fail it, and the
    /// rest complete it.
    pub fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            401 | 408 | 425 | 429 | 503 => Self::Release,
            400.. => Self::Fail,
            _ => Self::Complete,
        }
    }
}
