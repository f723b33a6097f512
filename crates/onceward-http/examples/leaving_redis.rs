//! A service on its way from `SET NX` on Redis to onceward, with no downtime and a way back.
//!
//!     cargo run --example leaving_redis -- --stage both --redis redis://127.0.0.1 --data DIR
//!
//! docs/leaving-redis.md says when to deploy each stage. Each charge is printed as a line.

use std::error::Error;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router, routing::post};
use clap::{Parser, ValueEnum};
use onceward::Store;
use onceward_http::{Disposition, IdempotencyLayer};
use redis::aio::MultiplexedConnection;
use tokio::signal::unix::{SignalKind, signal};

const PENDING: &[u8] = b"pending";
const OLD_TTL_SECONDS: u64 = 24 * 3600;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// Only the old check
    Old,
    /// The layer outside, and the old check inside it
    Both,
    /// Only the layer
    New,
}

#[derive(Parser)]
struct Args {
    #[arg(long)]
    stage: Stage,
    /// The server that holds the old keys
    #[arg(long, value_name = "URL")]
    redis: String,
    /// The store's directory
    #[arg(long, value_name = "DIR")]
    data: std::path::PathBuf,
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: std::net::SocketAddr,
}

fn key_of(headers: &HeaderMap) -> Option<&str> {
    headers.get("idempotency-key")?.to_str().ok()
}

async fn charge(headers: HeaderMap) -> (StatusCode, String) {
    println!("charged {:?}", key_of(&headers).unwrap_or_default());
    tokio::time::sleep(Duration::from_millis(20)).await;
    (StatusCode::CREATED, format!("charged by process {}", std::process::id()))
}

/// The home-made check. It is as it was, except that it tells the layer when the handler has not run.
async fn old_check(
    State(mut redis): State<MultiplexedConnection>,
    request: Request,
    next: Next,
) -> Response {
    // The layer would otherwise store these answers, and replay "pending" for a day.
    let not_run = |status| (status, Extension(Disposition::Release)).into_response();
    let Some(key) = key_of(request.headers()).map(|key| format!("old:{key}")) else {
        return not_run(StatusCode::BAD_REQUEST);
    };
    let mut claim = redis::cmd("SET");
    claim.arg(&key).arg(PENDING).arg("NX").arg("GET").arg("EX").arg(OLD_TTL_SECONDS);
    match claim.query_async::<Option<Vec<u8>>>(&mut redis).await {
        Ok(None) => {}
        Ok(Some(found)) if found == PENDING => return not_run(StatusCode::CONFLICT),
        // The layer stores this replay, and so learns the keys that clients still retry.
        Ok(Some(body)) => return (StatusCode::CREATED, body).into_response(),
        Err(_) => return not_run(StatusCode::SERVICE_UNAVAILABLE),
    }
    let (parts, body) = next.run(request).await.into_parts();
    let Ok(body) = axum::body::to_bytes(body, 1 << 20).await else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    let mut finish = redis::cmd("SET");
    // If this fails the key stays pending, and is never run again.
    let _ = finish.arg(&key).arg(&*body).arg("KEEPTTL").exec_async(&mut redis).await;
    Response::from_parts(parts, body.into())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (args, mut app) = (Args::parse(), Router::new().route("/charges", post(charge)));
    if args.stage != Stage::New {
        let patient =
            redis::AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(30)));
        let redis = redis::Client::open(args.redis)?
            .get_multiplexed_async_connection_with_config(&patient)
            .await?;
        app = app.route_layer(from_fn_with_state(redis, old_check));
    }
    let open = || Store::builder().multi_process(true).open(&args.data);
    let store = (args.stage != Stage::Old).then(open).transpose()?;
    if let Some(store) = store.clone() {
        app = app.route_layer(IdempotencyLayer::new(store, |_| Some("shop".into())));
    }

    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(async move { _ = terminate.recv().await })
        .await?;
    if let Some(store) = store {
        store.close().await?;
    }
    Ok(())
}
