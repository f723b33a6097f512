//! The adapter for gRPC servers. It needs no gRPC library, and so fits any that is built on tower.

pub(crate) mod service;

use tower_layer::Layer;

use crate::exchange::settings::{GrpcMethods, Protocol};
use crate::grpc::service::Grpc;
use crate::layer::IdempotencyLayer;

/// gRPC's own services, which change nothing.
const STANDARD_SERVICES: [&str; 3] = [
    "/grpc.health.v1.Health",
    "/grpc.reflection.v1.ServerReflection",
    "/grpc.reflection.v1alpha.ServerReflection",
];

/// Makes a gRPC server's unary calls safe to retry. [`IdempotencyLayer::grpc`] makes one.
///
/// The key is the metadata `idempotency-key`, and hooks see metadata as headers. Name no streaming
/// method. A call of a method that was not named passes through untouched if it has no key, and is
/// refused if it has one, unless you let it [`pass`](Self::pass). A replay has the metadata
/// `idempotent-replayed`, and a refusal has `idempotency-problem` with its
/// [code](crate::ProblemKind::code).
///
/// The handler's status does to its key what [an HTTP status](crate::Disposition::of) would:
///
/// | gRPC | HTTP |
/// |---|---|
/// | `OK` | 200 |
/// | `UNIMPLEMENTED` | 405 |
/// | `UNAUTHENTICATED`, `RESOURCE_EXHAUSTED`, `UNAVAILABLE` | 401, 429, 503 |
/// | `CANCELLED`, `DEADLINE_EXCEEDED` | 504 |
/// | `INTERNAL`, `UNKNOWN`, `DATA_LOSS` | 500 |
/// | the rest | a final 4xx |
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
pub struct GrpcLayer(IdempotencyLayer);

impl IdempotencyLayer {
    /// A layer with these options for a gRPC server, such as tonic's. Only the `unary_methods`, each
    /// written as `/package.Service/Method`, take a key. See [`GrpcLayer`].
    pub fn grpc(self, unary_methods: impl IntoIterator<Item = impl AsRef<str>>) -> GrpcLayer {
        let methods = GrpcMethods {
            protected: unary_methods.into_iter().map(path).collect(),
            passing: STANDARD_SERVICES.map(String::from).into(),
        };
        GrpcLayer(self.with(|settings| settings.protocol = Protocol::Grpc(methods)))
    }
}

impl GrpcLayer {
    /// Lets calls of these methods, or of these whole services, pass unprotected although they
    /// have a key. Write each as `/package.Service/Method` or `/package.Service`. The health and
    /// reflection services always pass.
    pub fn pass(self, methods_or_services: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self(self.0.with(|settings| {
            if let Protocol::Grpc(methods) = &mut settings.protocol {
                methods.passing.extend(methods_or_services.into_iter().map(path));
            }
        }))
    }
}

/// Spells a method's or a service's name as it appears in a call's path.
fn path(name: impl AsRef<str>) -> String {
    format!("/{}", name.as_ref().trim_matches('/'))
}

impl<S> Layer<S> for GrpcLayer {
    type Service = Grpc<S>;

    fn layer(&self, inner: S) -> Grpc<S> {
        Grpc(self.0.layer(inner))
    }
}
