//! An orders service that writes each order exactly once, on any number of replicas.
//!
//!     cargo run --release --example orders -- --database postgres://localhost/shop
//!     curl -i 127.0.0.1:8080/orders -H 'Authorization: Bearer sk_alice' \
//!          -H 'Idempotency-Key: order-1' --json '{"item": "book"}'
//!
//! The order's row and the response are one transaction. A crash leaves both or neither, so a retry
//! either replays the response or runs the handler again, and no key is ever in doubt.

use std::error::Error;
use std::time::Duration;

use axum::extract::State;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use clap::Parser;
use onceward_http::{Completion, Disposition, IdempotencyLayer};
use serde::Deserialize;
use serde_json::json;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;

/// The lock lets replicas start together.
const SCHEMA: &str = "
    SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, account text NOT NULL, item text NOT NULL)";

#[derive(Parser)]
struct Args {
    /// The postgres:// URL of the database that holds both the orders and the keys
    #[arg(long, value_name = "URL")]
    database: String,
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: std::net::SocketAddr,
    /// How long after a replica dies another may run its requests again
    #[arg(long, default_value_t = 10)]
    lease_seconds: u64,
}

#[derive(Deserialize)]
struct Order {
    item: String,
}

/// The database failed, and the client should retry with the same key.
struct Unavailable(Box<dyn Error + Send + Sync>);

impl<E: Error + Send + Sync + 'static> From<E> for Unavailable {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Unavailable {
    fn into_response(self) -> Response {
        eprintln!("an order failed: {}", self.0);
        // Before the commit, nothing has happened. After it, the layer leaves the key alone.
        (StatusCode::SERVICE_UNAVAILABLE, Extension(Disposition::Release)).into_response()
    }
}

/// Stands for authentication: the secret `sk_alice` is the account `alice`.
fn account(headers: &HeaderMap) -> Option<String> {
    Some(headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer sk_")?.to_owned())
}

async fn place_order(
    State(pool): State<PgPool>,
    Extension(completion): Extension<Completion>,
    headers: HeaderMap,
    Json(order): Json<Order>,
) -> Result<impl IntoResponse, Unavailable> {
    let mut transaction = pool.begin().await?;
    let id: i64 =
        sqlx::query_scalar("INSERT INTO orders (account, item) VALUES ($1, $2) RETURNING id")
            .bind(account(&headers))
            .bind(&order.item)
            .fetch_one(&mut *transaction)
            .await?;
    let response = (StatusCode::CREATED, Json(json!({"id": id, "item": order.item})));
    Ok(completion.commit(transaction, response.into_response()).await?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let pool = PgPoolOptions::new().acquire_timeout(Duration::from_secs(5));
    let pool = pool.connect(&args.database).await?;
    sqlx::raw_sql(SCHEMA).execute(&pool).await?;
    let lease = Duration::from_secs(args.lease_seconds);
    let store = onceward_sqlx::builder(&pool).lease(lease).connect().await?;
    // All of the handler's work is in its transaction, so it is safe to run again after a crash.
    let layer = IdempotencyLayer::new(store.clone(), |parts| account(&parts.headers)).resume();
    let app = Router::new().route("/orders", post(place_order)).route_layer(layer).with_state(pool);

    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    axum::serve(listener, app).with_graceful_shutdown(interrupted).await?;
    // Handlers whose clients have left are still at work.
    Ok(store.close().await?)
}
