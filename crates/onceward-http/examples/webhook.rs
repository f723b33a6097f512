//! Receives Stripe's webhooks, and credits each payment exactly once.
//!
//!     STRIPE_WEBHOOK_SECRET=whsec_... cargo run --release --example webhook -- --data DIR
//!     stripe listen --forward-to 127.0.0.1:8080/stripe
//!     curl 127.0.0.1:8080/balance
//!
//! The signature is checked first, so that a forged delivery cannot use up an event's id.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use clap::Parser;
use hmac::{Hmac, KeyInit, Mac};
use onceward::Store;
use onceward_http::{Completion, IdempotencyLayer};
use serde_json::Value;

const SENDER: &str = "stripe";
const PAID: &str = "payment_intent.succeeded";
/// An older signature may be on a delivery that somebody has recorded.
const SIGNATURE_AGE_MAX: Duration = Duration::from_secs(300);

#[derive(Clone, Parser)]
struct Args {
    /// The store's directory
    #[arg(long, value_name = "DIR")]
    data: std::path::PathBuf,
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: std::net::SocketAddr,
    /// Makes the handler slow, to try duplicates and crashes on
    #[arg(long, default_value_t = 0)]
    delay_ms: u64,
    /// Makes the handler answer 500, as it would while something that it needs is down
    #[arg(long)]
    fail: bool,
}

/// The header is `t=TIME,v1=SIGNATURE`, with more than one `v1` while the secret is being changed.
fn is_signed(header: &str, body: &[u8], secret: &str) -> Option<bool> {
    let values = |name| header.split(',').filter_map(move |pair| pair.trim().strip_prefix(name));
    let time = values("t=").next()?;
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?;
    let is_recent = now.abs_diff(Duration::from_secs(time.parse().ok()?)) <= SIGNATURE_AGE_MAX;
    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).ok()?;
    let mac = mac.chain_update(time).chain_update(".").chain_update(body);
    let mut signatures = values("v1=").filter_map(|signature| hex::decode(signature).ok());
    Some(is_recent && signatures.any(|signature| mac.clone().verify_slice(&signature).is_ok()))
}

async fn check_signature(State(secret): State<Arc<str>>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, 2 << 20).await else {
        return StatusCode::PAYLOAD_TOO_LARGE.into_response();
    };
    let header = parts.headers.get("stripe-signature").and_then(|header| header.to_str().ok());
    if header.and_then(|header| is_signed(header, &body, &secret)) != Some(true) {
        return (StatusCode::BAD_REQUEST, "the signature is not valid").into_response();
    }
    next.run(Request::from_parts(parts, Body::from(body))).await
}

/// Stripe can send two events for one payment. A payment succeeds only once, so its own id is the
/// key. Events of a type that an object can have many times, such as updates, go by their ids.
fn key_of(event: &Value) -> Option<String> {
    match event["type"].as_str()? {
        PAID => Some(format!("{PAID}:{}", event["data"]["object"]["id"].as_str()?)),
        _ => event["id"].as_str().map(String::from),
    }
}

fn cents_in(row: Option<Vec<u8>>) -> u64 {
    row.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_be_bytes)
}

async fn handle_event(
    State(args): State<Args>,
    Extension(completion): Extension<Completion>,
    Json(event): Json<Value>,
) -> Result<impl IntoResponse, StatusCode> {
    println!("handling {}", event["id"]);
    tokio::time::sleep(Duration::from_millis(args.delay_ms)).await;
    if args.fail {
        return Err(StatusCode::INTERNAL_SERVER_ERROR);
    }
    // The credit and the answer are one write, so it is safe for a later attempt to get here.
    let committed = completion.commit_with(move |tables| {
        if event["type"] == PAID {
            let paid = event["data"]["object"]["amount"].as_u64().unwrap_or_default();
            let balance = cents_in(tables.get("balances", "shop")?).saturating_add(paid);
            tables.put("balances", "shop", balance.to_be_bytes())?;
        }
        Ok::<_, onceward::Error>(StatusCode::OK.into_response())
    });
    committed.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let secret = std::env::var("STRIPE_WEBHOOK_SECRET").map_err(|_| "set STRIPE_WEBHOOK_SECRET")?;
    let store = Store::open(&args.data)?;
    // The handler's whole effect commits with its answer, so it may run again after a crash.
    let once_for_each_event = IdempotencyLayer::webhook(store.clone(), SENDER)
        .key_from(|_, body| Ok(key_of(&serde_json::from_slice(body)?)))
        .resume();
    let balances = store.tenant(SENDER)?.table("balances");
    let balance = async move || {
        let row = balances.get("shop").await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
        Ok::<_, StatusCode>(Json(cents_in(row)))
    };
    let app = Router::new()
        .route("/stripe", post(handle_event))
        .route_layer(once_for_each_event)
        .route_layer(from_fn_with_state(Arc::from(secret), check_signature))
        .route("/balance", get(balance))
        .with_state(args.clone());

    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    axum::serve(listener, app).with_graceful_shutdown(interrupted).await?;
    Ok(store.close().await?)
}
