//! The options that say what reads a result, for `resolve` and `import`.

use http::{HeaderName, HeaderValue, StatusCode};
use onceward_core::Blob;

/// In the order of their numbers.
const GRPC_STATUSES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Reader {
    /// For keys of the HTTP layer: the status of the response, whose body is the result
    #[arg(long, value_name = "CODE", group = "form")]
    pub(crate) http_status: Option<StatusCode>,
    /// A header of that response, as "Name: value". May be repeated
    #[arg(long, requires = "http_status", value_parser = header)]
    header: Vec<(HeaderName, HeaderValue)>,
    /// For keys of the gRPC layer: the status, such as OK or 9. The result is the encoded reply for
    /// OK, and otherwise the error's text
    #[arg(long, value_name = "STATUS", group = "form", value_parser = grpc_status)]
    pub(crate) grpc_status: Option<u8>,
    /// For keys of `Tenant::run`: the result is JSON
    #[arg(long, group = "form")]
    typed: bool,
    /// For keys of `Tenant::claim`: the result is stored as it is
    #[arg(long, group = "form")]
    raw: bool,
}

impl Reader {
    pub(crate) fn is_given(&self) -> bool {
        self.http_status.is_some() || self.grpc_status.is_some() || self.typed || self.raw
    }

    /// The operator's bytes as this reader expects them.
    pub(crate) fn encode(&self, bytes: &[u8]) -> Result<Blob, String> {
        if self.typed {
            serde_json::from_slice::<serde::de::IgnoredAny>(bytes)
                .map_err(|error| format!("the result is not JSON: {error}"))?;
        }
        if let Some(status) = self.grpc_status {
            return Ok((*onceward_http::encode_grpc_response(status, bytes)).into());
        }
        let Some(status) = self.http_status else { return Ok(bytes.into()) };
        let mut response = http::Response::new(bytes);
        *response.status_mut() = status;
        response.headers_mut().extend(self.header.iter().cloned());
        Ok((*onceward_http::encode_response(&response)).into())
    }
}

fn header(
    text: &str,
) -> Result<(HeaderName, HeaderValue), Box<dyn std::error::Error + Send + Sync>> {
    let (name, value) = text.split_once(':').ok_or("expected \"Name: value\"")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

fn grpc_status(text: &str) -> Result<u8, String> {
    let is_meant =
        |(number, name): &(u8, &str)| text.eq_ignore_ascii_case(name) || text == number.to_string();
    let found = (0..).zip(GRPC_STATUSES).find(is_meant);
    found
        .map(|(number, _)| number)
        .ok_or_else(|| format!("expected 0 to 16, or one of {}", GRPC_STATUSES.join(", ")))
}
