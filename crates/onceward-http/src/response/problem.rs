//! The reasons for which the layer answers a request itself, whatever the protocol.

use std::borrow::Cow;
use std::time::Duration;

use http::StatusCode;
use onceward::{Error, ErrorKind};
use onceward_core::callback::contain;

const RETRY_AFTER_MIN: Duration = Duration::from_secs(1);
const RETRY_AFTER_MAX: Duration = Duration::from_secs(60);

/// Why the layer answers a request itself. See
/// [`render_problems`](crate::IdempotencyLayer::render_problems).
#[derive(Clone, Debug)]
pub struct Problem {
    kind: ProblemKind,
    detail: Cow<'static, str>,
    retry_after: Option<Duration>,
}

/// The kinds of [`Problem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProblemKind {
    /// The request has no key.
    MissingKey,
    /// The key is empty, repeated, malformed or too long.
    InvalidKey,
    /// The request names no valid tenant.
    NoTenant,
    /// The request's body is over the limit.
    BodyTooLarge,
    /// The request's body broke off.
    BodyUnreadable,
    /// A request with this key is running, or the layer's reconciler will finish it.
    InProgress,
    /// The key was first used for a different request.
    KeyReused,
    /// A request with this key was cut short, and may have taken effect.
    OutcomeUnknown,
    /// The request was carried out, but its response was too large to keep, or could not be redacted.
    ResponseNotStored,
    /// The request was carried out, but its stored result is not a response.
    ResponseUnreadable,
    /// The tenant or the store is at its quota.
    QuotaExceeded,
    /// The store is down.
    StoreUnavailable,
    /// Too many handlers are running for clients that have left.
    Overloaded,
    /// The layer's set-up is not safe.
    Misconfigured,
    /// A hook failed or panicked before the handler ran.
    HookFailed,
    /// The request was answered before, and that response was erased.
    ResponseErased,
}

impl ProblemKind {
    /// Its name in the default answers, such as `key-reused`.
    pub fn code(self) -> &'static str {
        self.describe().1
    }

    /// The status, the code and the title.
    pub(crate) fn describe(self) -> (StatusCode, &'static str, &'static str) {
        use StatusCode as S;
        let (server_error, unavailable) = (S::INTERNAL_SERVER_ERROR, S::SERVICE_UNAVAILABLE);
        match self {
            Self::MissingKey => (S::BAD_REQUEST, "missing-key", "Idempotency key missing"),
            Self::InvalidKey => (S::BAD_REQUEST, "invalid-key", "Idempotency key invalid"),
            Self::NoTenant => (S::UNAUTHORIZED, "no-tenant", "Account unknown"),
            Self::BodyTooLarge => (S::PAYLOAD_TOO_LARGE, "body-too-large", "Body too large"),
            Self::BodyUnreadable => (S::BAD_REQUEST, "body-unreadable", "Body unreadable"),
            Self::InProgress => (S::CONFLICT, "in-progress", "Request in progress"),
            Self::KeyReused => (S::UNPROCESSABLE_ENTITY, "key-reused", "Idempotency key reused"),
            Self::OutcomeUnknown => (server_error, "outcome-unknown", "Outcome unknown"),
            Self::ResponseNotStored => (server_error, "response-not-stored", "Response not stored"),
            Self::ResponseUnreadable => {
                (server_error, "response-unreadable", "Stored response unreadable")
            }
            Self::ResponseErased => (S::GONE, "response-erased", "Response erased"),
            Self::QuotaExceeded => (S::TOO_MANY_REQUESTS, "quota-exceeded", "Too many keys"),
            Self::StoreUnavailable => {
                (unavailable, "store-unavailable", "Idempotency store unavailable")
            }
            Self::Overloaded => (unavailable, "overloaded", "Too much work in progress"),
            Self::Misconfigured => (server_error, "misconfigured", "Idempotency misconfigured"),
            Self::HookFailed => (server_error, "hook-failed", "Idempotency hook failed"),
        }
    }
}

impl Problem {
    /// What went wrong.
    pub fn kind(&self) -> ProblemKind {
        self.kind
    }

    /// A sentence or two for the client. It names no path, server or stored data.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// Whether sending the same request again, with the same key, can help.
    pub fn is_retryable(&self) -> bool {
        self.retry_after.is_some()
    }

    /// How long to wait before that, in whole seconds.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Makes a problem that a retry cannot help.
    pub(crate) fn new(kind: ProblemKind, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, detail: detail.into(), retry_after: None }
    }

    pub(crate) fn temporary(kind: ProblemKind, detail: &'static str) -> Self {
        Self::new(kind, detail).retryable_if(true)
    }

    fn retryable_if(self, is_retryable: bool) -> Self {
        Self { retry_after: is_retryable.then_some(RETRY_AFTER_MIN), ..self }
    }

    /// Work that has run for long is likely to go on for long, so retries grow further apart.
    pub(crate) fn in_progress(running_for: Duration) -> Self {
        let wait = Duration::from_secs(running_for.as_secs() / 2);
        let retry_after = Some(wait.clamp(RETRY_AFTER_MIN, RETRY_AFTER_MAX));
        let detail = "A request with this key is running. Retry later.";
        Self { retry_after, ..Self::new(ProblemKind::InProgress, detail) }
    }

    /// The same for a key in doubt that the layer's reconciler will still finish.
    pub(crate) fn awaiting_reconciler(waited: Duration) -> Self {
        let detail =
            "A request with this key was cut short, and the service is finishing it. Retry later.";
        Self { detail: detail.into(), ..Self::in_progress(waited) }
    }

    /// Reports a key in doubt. A retry helps only if the layer `resumes` or reconciles it.
    pub(crate) fn outcome_unknown(resumes: bool) -> Self {
        let detail = "A request with this key was cut short, and may have taken effect. Find out \
                      before you send it with a new key.";
        Self::new(ProblemKind::OutcomeUnknown, detail).retryable_if(resumes)
    }

    /// Reports a set-up that could run a handler twice or replay the wrong response, and logs `remedy`.
    pub(crate) fn misconfigured(remedy: &str) -> Self {
        contain(|| tracing::error!(target: "onceward", "a request was refused: {remedy}"));
        let detail = "The service cannot make this request safe to retry, and its log says why. \
                      This request was not run.";
        Self::new(ProblemKind::Misconfigured, detail)
    }

    /// Reports a hook that failed or panicked, and logs `cause`.
    pub(crate) fn hook_failed(cause: &str) -> Self {
        contain(
            || tracing::error!(target: "onceward", ?cause, "a hook of the idempotency layer failed"),
        );
        let detail = "The service failed while it checked this request, and its log says why. This request was not run.";
        Self::new(ProblemKind::HookFailed, detail)
    }

    /// The error's text stays in the log: it may name paths and servers.
    pub(crate) fn of_store(error: Error) -> Self {
        match error.kind() {
            ErrorKind::QuotaExceeded => Self::temporary(
                ProblemKind::QuotaExceeded,
                "No new key is accepted for now. This request was not run.",
            ),
            ErrorKind::Erased => Self::new(
                ProblemKind::ResponseErased,
                "This request was answered before, and that response has been erased. Do not send it again.",
            ),
            ErrorKind::TooLarge => Self::new(ProblemKind::InvalidKey, "The key is too long."),
            _ => {
                contain(
                    || tracing::error!(target: "onceward", %error, "cannot claim a request's key"),
                );
                Self::temporary(
                    ProblemKind::StoreUnavailable,
                    "This request was not run, but an earlier one with its key may have been. Retry \
                     with the same key.",
                )
            }
        }
    }
}
