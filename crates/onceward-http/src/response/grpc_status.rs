//! gRPC's status codes: those that a handler returns, and those that the layer refuses with.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use onceward_core::response::{Raw, StoredResponse};
use onceward_core::rules::Report;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode, utf8_percent_encode};

use crate::response::problem::{Problem, ProblemKind};

pub(crate) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE_ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Copy, PartialEq, Eq)]
enum Code {
    Ok = 0,
    Cancelled = 1,
    Unknown = 2,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
}

/// Reads a gRPC status as the matching HTTP status is read. A call without a status was cut off, so
/// it counts as timed out.
pub(crate) fn report(headers: &HeaderMap) -> Report {
    use Code::*;
    let Some(status) = headers.get(STATUS).and_then(|it| it.to_str().ok()?.parse::<u8>().ok())
    else {
        return Report::TimedOut;
    };
    let reports: [(&[Code], _); 5] = [
        (&[Ok], Report::Success),
        (&[Unimplemented], Report::Rejected),
        (&[Unauthenticated, ResourceExhausted, Unavailable], Report::NotAdmitted),
        (&[Cancelled, DeadlineExceeded], Report::TimedOut),
        (&[Internal, Unknown, DataLoss], Report::ServerError),
    ];
    let found = reports.into_iter().find(|(codes, _)| codes.iter().any(|&it| it as u8 == status));
    found.map_or(Report::Refused, |(_, report)| report)
}

/// The stored result that a gRPC layer replays as this answer to a unary call, to
/// [resolve](onceward::Store::resolve) a key with. For the status 0, `message` is the encoded reply.
/// For any other it is the error's text.
///
/// ```
/// let declined = onceward_http::encode_grpc_response(9, b"card declined");
/// let response = onceward_http::decode_response(&declined).unwrap();
/// assert_eq!(response.headers()["grpc-status"], "9");
/// ```
pub fn encode_grpc_response(status: u8, message: &[u8]) -> Vec<u8> {
    let (code, mut headers) =
        (status.to_string(), vec![("content-type", Raw(b"application/grpc"))]);
    let ending = ("grpc-status", Raw(code.as_bytes()));
    if status == Code::Ok as u8 {
        // A message follows a byte that says that it is not compressed, and its length.
        let body = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
        return StoredResponse::Whole {
            status: 200,
            headers,
            body: Raw(&body),
            trailers: vec![ending],
        }
        .encode();
    }
    let text = percent_encode(message, MESSAGE_ESCAPED).to_string();
    headers.extend([ending, ("grpc-message", Raw(text.as_bytes()))]);
    StoredResponse::Whole { status: 200, headers, body: Raw(&[]), trailers: Vec::new() }.encode()
}

/// Renders a problem as a gRPC response that has a status and no message.
pub(crate) fn refusal(problem: &Problem) -> Response<Bytes> {
    use ProblemKind::*;
    let code = match problem.kind() {
        MissingKey | InvalidKey => Code::InvalidArgument,
        NoTenant => Code::Unauthenticated,
        BodyTooLarge | QuotaExceeded => Code::ResourceExhausted,
        InProgress => Code::Aborted,
        KeyReused => Code::FailedPrecondition,
        OutcomeUnknown => Code::Unknown,
        ResponseNotStored | ResponseUnreadable | ResponseErased => Code::DataLoss,
        StoreUnavailable | Overloaded => Code::Unavailable,
        BodyUnreadable | Misconfigured | HookFailed => Code::Internal,
    };
    let message = utf8_percent_encode(problem.detail(), MESSAGE_ESCAPED).to_string();
    // Clients with a retry policy obey it, and take a negative one as "do not retry".
    let pushback_ms = problem.retry_after().map_or(-1, |wait| wait.as_millis() as i64);
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(STATUS, (code as u16).into());
    headers.insert("grpc-retry-pushback-ms", pushback_ms.into());
    headers.insert("idempotency-problem", HeaderValue::from_static(problem.kind().code()));
    if let Ok(message) = message.try_into() {
        headers.insert("grpc-message", message);
    }
    response
}
