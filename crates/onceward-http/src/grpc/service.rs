//! The service that adapts a gRPC server's request bodies to the layer.

use std::fmt;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Request;
use tower_service::Service;

use crate::layer::service::Idempotency;
use crate::response::body::{Body, BoxError};

/// The service that [`GrpcLayer`](crate::GrpcLayer) makes.
#[derive(Clone)]
pub struct Grpc<S>(pub(super) Idempotency<S>);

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
