//! The HTTP layer over loopback sockets. Each case runs on HTTP/1.1 and on HTTP/2.

mod atomic;
pub mod client;
mod frameworks;
mod identity;
mod interruptions;
mod neighbours;
mod protocol;
mod reconciling;
mod requests;
mod responses;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use client::Client;
use http::Version;
use onceward::Store;
use onceward_http::IdempotencyLayer;

pub const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

#[derive(Clone, Default)]
struct Runs(Arc<AtomicU32>);

impl Runs {
    fn count(&self) -> u32 {
        self.0.load(SeqCst)
    }

    /// Answers every request with `handler`, which is told the number of its run.
    fn router<F: Future<Output: IntoResponse> + Send>(
        &self,
        handler: impl Fn(u32, Request) -> F + Clone + Send + Sync + 'static,
    ) -> Router {
        let runs = self.clone();
        Router::new().fallback(async move |request: Request| -> Response {
            handler(runs.0.fetch_add(1, SeqCst) + 1, request).await.into_response()
        })
    }
}

async fn numbered(run: u32, _: Request) -> String {
    format!("run {run}")
}

fn layer_on(store: &Store) -> IdempotencyLayer {
    IdempotencyLayer::new(store.clone(), |parts| {
        Some(parts.headers.get("authorization")?.to_str().ok()?.strip_prefix("Bearer sk_")?.into())
    })
}

fn layer() -> IdempotencyLayer {
    layer_on(&Store::in_memory().unwrap())
}

async fn listen(version: Version, router: Router) -> Client {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let client = Client { address: socket.local_addr().unwrap(), version };
    tokio::spawn(axum::serve(socket.listen(2048).unwrap(), router).into_future());
    client
}

async fn serve<F: Future<Output: IntoResponse> + Send>(
    version: Version,
    layer: IdempotencyLayer,
    handler: impl Fn(u32, Request) -> F + Clone + Send + Sync + 'static,
) -> (Client, Runs) {
    let runs = Runs::default();
    (listen(version, runs.router(handler).layer(layer)).await, runs)
}
