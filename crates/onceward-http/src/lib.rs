//! The `Idempotency-Key` header for axum and tower, as in the IETF draft
//! "The Idempotency-Key HTTP Header Field".
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::post};
//! use onceward::Store;
//! use onceward_http::IdempotencyLayer;
//! use tower::ServiceExt;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let layer = IdempotencyLayer::new(Store::in_memory()?, |_parts| Some("acct_42".to_owned()));
//! let app = Router::new().route("/charges", post(async || "charged")).layer(layer);
//!
//! let charge = || Request::post("/charges").header("Idempotency-Key", "k1").body(Body::empty());
//! let first = app.clone().oneshot(charge()?).await?;
//! let retry = app.oneshot(charge()?).await?;
//! assert!(!first.headers().contains_key("Idempotent-Replayed"));
//! assert_eq!(retry.headers()["Idempotent-Replayed"], "true");
//! # Ok(()) }
//! ```
//!
//! | request | answer |
//! |---|---|
//! | a PUT or DELETE without a key, or a method other than those, POST and PATCH | passes through |
//! | no key, or an empty, repeated, malformed or overlong one | 400 |
//! | no tenant | 401 |
//! | a body over the limit | 413 |
//! | first use | the handler's response, once it is durable |
//! | a retry | the same response, with `Idempotent-Replayed: true` |
//! | a retry while the handler runs | 409 |
//! | the same key with another method, path, query, media type or body | 422 |
//! | a retry after a crash, a panic or [an answer that leaves doubt](Disposition::of) | 500, and the handler does not run |
//! | quota reached; store unavailable or overloaded | 429; 503 |
//!
//! The handler finds its [`onceward::Attempt`] in the request's extensions, and a [`Completion`] to
//! commit its own data together with its response. Put authentication, compression and time-outs
//! outside this layer. On a tokio runtime, a handler that has started runs to its end even if the
//! client leaves.
//!
//! With [`keep_requests`](IdempotencyLayer::keep_requests) and a
//! [`reconciler`](IdempotencyLayer::reconciler), a request that is cut short finishes itself.
//!
//! The same layer also serves [webhooks](IdempotencyLayer::webhook) and [gRPC](GrpcLayer), and
//! actix-web through `onceward-actix`.

// Each folder imports only from those before it: request, response, exchange, layer, grpc.
mod exchange;
mod grpc;
mod layer;
mod request;
mod response;

pub use exchange::completion::Completion;
pub use grpc::GrpcLayer;
pub use grpc::service::Grpc;
pub use layer::IdempotencyLayer;
pub use layer::future::ResponseFuture;
pub use layer::reconciler::Reconciler;
pub use layer::service::Idempotency;
pub use request::fingerprint::request_fingerprint;
pub use response::body::Body;
pub use response::disposition::Disposition;
pub use response::grpc_status::encode_grpc_response;
pub use response::problem::{Problem, ProblemKind};
pub use response::stored::{decode_response, encode_response};

/// For onceward's own adapters, tests and fuzz targets. **Not public API.**
#[doc(hidden)]
pub mod internal {
    pub use crate::exchange::admission::{Admission, Screened};
    pub use crate::exchange::background::{Charge, Cost};
    pub use crate::exchange::run::Run;
    pub use crate::response::stored::{StoredResponse, read_response};

    /// Returns `None` if the request passes through `layer` untouched.
    pub fn screen(
        layer: &crate::IdempotencyLayer,
        parts: &http::request::Parts,
    ) -> Option<Screened> {
        crate::exchange::admission::screen(&layer.0, parts)
    }

    /// The key that a header value names, or why it names none.
    pub fn parse_key(value: &[u8]) -> Result<String, String> {
        crate::request::key::parse(value)
    }

    /// The request that the layer has kept for its reconciler, if these bytes are one.
    pub fn read_kept_request(bytes: &[u8]) -> Option<http::Request<bytes::Bytes>> {
        crate::request::kept::KeptRequest::decode(bytes)?.to_request().ok()
    }
}
