//! The layer's own answers, as RFC 9457 problem details.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use onceward::{Error, ErrorKind};

use crate::Body;

#[derive(Debug)]
pub(crate) enum Problem {
    MissingKey(String),
    InvalidKey(String),
    NoTenant,
    BodyTooLarge(usize),
    BodyBroken,
    InProgress(Duration),
    Mismatch,
    OutcomeUnknown,
    /// With the status of the response that was too large.
    ResponseNotStored(u16),
    ResponseUnreadable,
    QuotaExceeded,
    StoreUnavailable,
}

impl From<Error> for Problem {
    /// The error's text stays in the log: it may name paths and servers.
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::QuotaExceeded => Self::QuotaExceeded,
            ErrorKind::TooLarge => Self::InvalidKey("The key is too long.".into()),
            _ => {
                tracing::error!(target: "onceward", %error, "cannot claim a request's key");
                Self::StoreUnavailable
            }
        }
    }
}

impl Problem {
    /// The status, the fragment of the `type`, and the title.
    fn kind(&self) -> (StatusCode, &'static str, &'static str) {
        use StatusCode as S;
        let server_error = S::INTERNAL_SERVER_ERROR;
        match self {
            Self::MissingKey(_) => (S::BAD_REQUEST, "missing-key", "Idempotency key missing"),
            Self::InvalidKey(_) => (S::BAD_REQUEST, "invalid-key", "Idempotency key invalid"),
            Self::NoTenant => (S::UNAUTHORIZED, "no-tenant", "Account unknown"),
            Self::BodyTooLarge(_) => (S::PAYLOAD_TOO_LARGE, "body-too-large", "Body too large"),
            Self::BodyBroken => (S::BAD_REQUEST, "body-unreadable", "Body unreadable"),
            Self::InProgress(_) => (S::CONFLICT, "in-progress", "Request in progress"),
            Self::Mismatch => (S::UNPROCESSABLE_ENTITY, "key-reused", "Idempotency key reused"),
            Self::OutcomeUnknown => (server_error, "outcome-unknown", "Outcome unknown"),
            Self::ResponseNotStored(_) => {
                (server_error, "response-not-stored", "Response not stored")
            }
            Self::ResponseUnreadable => {
                (server_error, "response-unreadable", "Stored response unreadable")
            }
            Self::QuotaExceeded => (S::TOO_MANY_REQUESTS, "quota-exceeded", "Too many keys"),
            Self::StoreUnavailable => {
                (S::SERVICE_UNAVAILABLE, "store-unavailable", "Idempotency store unavailable")
            }
        }
    }

    fn detail(self) -> String {
        match self {
            Self::MissingKey(detail) | Self::InvalidKey(detail) => detail,
            Self::NoTenant => "The request does not identify an account.".into(),
            Self::BodyTooLarge(limit) => format!("The request body is over {limit} bytes."),
            Self::BodyBroken => "The request body did not arrive whole. Nothing was done.".into(),
            Self::InProgress(_) => "A request with this key is running. Retry later.".into(),
            Self::Mismatch => "This key was first used for a different request.".into(),
            Self::OutcomeUnknown => "A request with this key was cut short, and may have taken \
                                     effect. Find out before you send it with a new key."
                .into(),
            Self::ResponseNotStored(status) => format!(
                "The request was carried out and answered with status {status}, but the response \
                 was too large to keep."
            ),
            Self::ResponseUnreadable => {
                "The request was carried out, but its response cannot be replayed.".into()
            }
            Self::QuotaExceeded => "No new key is accepted for now. Nothing was done.".into(),
            Self::StoreUnavailable => "Nothing was done. Retry with the same key.".into(),
        }
    }

    pub(crate) fn into_response(self, documentation_url: &str) -> Response<Body> {
        let (status, name, title) = self.kind();
        let retry_after_seconds = match &self {
            Self::InProgress(wait) => Some(wait.as_secs().max(1)),
            Self::QuotaExceeded | Self::StoreUnavailable => Some(1),
            _ => None,
        };
        let document = serde_json::json!({
            "type": format!("{documentation_url}#{name}"),
            "title": title,
            "status": status.as_u16(),
            "detail": self.detail(),
        });
        let mut response = Response::new(Bytes::from(document.to_string()).into());
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        headers.extend(retry_after_seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
        response
    }
}
