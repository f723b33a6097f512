//! A problem as a response: in RFC 9457's form, in the API's own, or as a gRPC status.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use onceward_core::callback::panic_message;

use crate::exchange::settings::{Protocol, Settings};
use crate::response::body::Body;
use crate::response::disposition::Disposition;
use crate::response::grpc_status;
use crate::response::problem::{Problem, ProblemKind};

pub(crate) fn refuse(settings: &Settings, problem: &Problem) -> Response<Body> {
    let may_have_run = matches!(
        problem.kind(),
        ProblemKind::OutcomeUnknown
            | ProblemKind::ResponseNotStored
            | ProblemKind::ResponseUnreadable
            | ProblemKind::ResponseErased
    );
    let mut response = match (&settings.protocol, &settings.render) {
        (Protocol::Grpc(_), _) => grpc_status::refusal(problem),
        (_, None) => problem_details(settings, problem),
        (_, Some(render)) => {
            let mut response = head(settings, problem, "application/json");
            match catch_unwind(AssertUnwindSafe(|| render(problem, &mut response))) {
                Ok(()) => response,
                Err(panic) => {
                    // `failed` tells the client that nothing was done, so it must not replace a
                    // problem which says that the handler may have run.
                    let failed = Problem::hook_failed(panic_message(&*panic));
                    problem_details(settings, if may_have_run { problem } else { &failed })
                }
            }
        }
    };
    // A layer around this one, with a key of its own, must not store the refusal.
    let disposition = if may_have_run { Disposition::Abandon } else { Disposition::Release };
    response.extensions_mut().insert(disposition);
    response.map(Body::from)
}

fn status(settings: &Settings, problem: &Problem) -> StatusCode {
    let status = problem.kind().describe().0;
    // Some senders deliver again only after a 5xx or a 429.
    let would_lose_the_event = settings.protocol == Protocol::Webhook
        && problem.is_retryable()
        && status.is_client_error()
        && status != StatusCode::TOO_MANY_REQUESTS;
    if would_lose_the_event { StatusCode::SERVICE_UNAVAILABLE } else { status }
}

fn head(settings: &Settings, problem: &Problem, content_type: &'static str) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = status(settings, problem);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.extend(problem.retry_after().map(|wait| (RETRY_AFTER, wait.as_secs().into())));
    if problem.kind() == ProblemKind::NoTenant {
        headers.insert(WWW_AUTHENTICATE, settings.challenge.clone());
    }
    response
}

fn problem_details(settings: &Settings, problem: &Problem) -> Response<Bytes> {
    let ((_, code, title), status) = (problem.kind().describe(), status(settings, problem));
    // These are the error types of Stripe's API, whose client libraries act on them.
    let error_type = match problem.kind() {
        ProblemKind::InProgress | ProblemKind::KeyReused => "idempotency_error",
        ProblemKind::QuotaExceeded => "rate_limit_error",
        _ if status.is_client_error() => "invalid_request_error",
        _ => "api_error",
    };
    let document = serde_json::json!({
        "type": format!("{}#{code}", settings.documentation_url),
        "title": title,
        "status": status.as_u16(),
        "detail": problem.detail(),
        "retryable": problem.is_retryable(),
        // Some clients take any body without this object for a success, whatever its status.
        "error": {"type": error_type, "code": code, "message": problem.detail()},
    });
    head(settings, problem, "application/problem+json").map(|_| document.to_string().into())
}
