//! The adapter for gRPC servers. It needs no gRPC library, and so fits any that is built on tower.

use std::fmt;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Request;
use tower_layer::Layer;
use tower_service::Service;

use crate::body::BoxError;
use crate::{Body, Idempotency, IdempotencyLayer};

/// Makes a gRPC server's unary calls safe to retry. [`IdempotencyLayer::grpc`] makes one.
///
/// The key is the metadata `idempotency-key`, and hooks see metadata as headers. Methods that were
/// not named pass through untouched; name no streaming one. A replay has the metadata
/// `idempotent-replayed`, and a refusal has `idempotency-problem` with its
/// [code](crate::ProblemKind::code).
///
/// | the handler's status | the key |
/// |---|---|
/// | `OK` | is complete |
/// | `UNAUTHENTICATED`, `UNIMPLEMENTED`, `RESOURCE_EXHAUSTED`, and `UNAVAILABLE` without any wait | is released |
/// | `CANCELLED`, `DEADLINE_EXCEEDED`, and any other `UNAVAILABLE` | is in doubt |
/// | the rest | has failed, and retries replay that status |
///
/// The fingerprint covers the method and the message's bytes. Some libraries write the entries of a
/// `map` field in another order each time; for such messages, supply a
/// [`fingerprint`](IdempotencyLayer::fingerprint).
///
/// ```
/// use onceward_http::{Body, IdempotencyLayer};
/// use tower::{Layer, ServiceExt};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let layer = IdempotencyLayer::new(onceward::Store::in_memory()?, |_| Some("acct_42".to_owned()))
///     .grpc(["/payments.Payments/Charge"]);
/// // With tonic: `Server::builder().layer(layer).add_service(payments)`.
/// let server = layer.layer(axum::Router::new());
///
/// let call_without_a_key = http::Request::post("/payments.Payments/Charge").body(Body::default())?;
/// assert_eq!(server.oneshot(call_without_a_key).await?.headers()["grpc-status"], "3");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GrpcLayer(pub(crate) IdempotencyLayer);

impl<S> Layer<S> for GrpcLayer {
    type Service = Grpc<S>;

    fn layer(&self, inner: S) -> Grpc<S> {
        Grpc(self.0.layer(inner))
    }
}

/// The service that [`GrpcLayer`] makes.
#[derive(Clone)]
pub struct Grpc<S>(Idempotency<S>);

/// tonic's own body cannot be made from bytes, but its services take any body.
impl<S, In> Service<Request<In>> for Grpc<S>
where
    Idempotency<S>: Service<Request<Body>>,
    In: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = <Idempotency<S> as Service<Request<Body>>>::Response;
    type Error = <Idempotency<S> as Service<Request<Body>>>::Error;
    type Future = <Idempotency<S> as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        self.0.call(request.map(Body::new))
    }
}

impl<S> fmt::Debug for Grpc<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grpc").finish_non_exhaustive()
    }
}
