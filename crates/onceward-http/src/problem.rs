//! The layer's own answers, as RFC 9457 problem details.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use onceward::{Error, ErrorKind};
use onceward_core::callback::contain;

use crate::{Body, Disposition};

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
    Overloaded,
    Misconfigured,
}

impl From<Error> for Problem {
    /// The error's text stays in the log: it may name paths and servers.
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::QuotaExceeded => Self::QuotaExceeded,
            ErrorKind::TooLarge => Self::InvalidKey("The key is too long.".into()),
            _ => {
                contain(
                    || tracing::error!(target: "onceward", %error, "cannot claim a request's key"),
                );
                Self::StoreUnavailable
            }
        }
    }
}

impl Problem {
    /// For a set-up that could run a handler twice or replay the wrong response. `remedy` is logged.
    pub(crate) fn misconfigured(remedy: &str) -> Self {
        contain(|| tracing::error!(target: "onceward", "a request was refused: {remedy}"));
        Self::Misconfigured
    }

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
            Self::Overloaded => (S::SERVICE_UNAVAILABLE, "overloaded", "Too much work in progress"),
            Self::Misconfigured => (server_error, "misconfigured", "Idempotency misconfigured"),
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
            Self::StoreUnavailable | Self::Overloaded => {
                "Nothing was done. Retry with the same key.".into()
            }
            Self::Misconfigured => {
                "The service cannot make this request safe to retry, and its log says why. Nothing \
                 was done."
                    .into()
            }
        }
    }

    /// The `type` of the `error` object, in the words of Stripe's API, whose clients act on it.
    fn error_type(&self) -> &'static str {
        match self {
            Self::InProgress(_) | Self::Mismatch => "idempotency_error",
            Self::QuotaExceeded => "rate_limit_error",
            _ if self.kind().0.is_client_error() => "invalid_request_error",
            _ => "api_error",
        }
    }

    pub(crate) fn into_response(
        self,
        documentation_url: &str,
        challenge: &HeaderValue,
    ) -> Response<Body> {
        let ((status, name, title), error_type) = (self.kind(), self.error_type());
        let mut response = Response::new(Body::default());
        *response.status_mut() = status;
        // A layer around this one, with a key of its own, must not store the refusal.
        response.extensions_mut().insert(Disposition::Release);
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        headers.extend(match &self {
            Self::InProgress(wait) => Some((RETRY_AFTER, wait.as_secs().max(1).into())),
            Self::QuotaExceeded | Self::StoreUnavailable | Self::Overloaded => {
                Some((RETRY_AFTER, 1.into()))
            }
            Self::NoTenant => Some((WWW_AUTHENTICATE, challenge.clone())),
            _ => None,
        });
        if matches!(
            self,
            Self::OutcomeUnknown | Self::ResponseNotStored(_) | Self::ResponseUnreadable
        ) {
            response.extensions_mut().insert(Disposition::Abandon);
        }
        let detail = self.detail();
        let document = serde_json::json!({
            "type": format!("{documentation_url}#{name}"),
            "title": title,
            "status": status.as_u16(),
            "detail": detail,
            // Some clients take any body without this object for a success, whatever its status.
            "error": {"type": error_type, "code": name, "message": detail},
        });
        response.map(|_| Bytes::from(document.to_string()).into())
    }
}
