//! A payments service that finishes its own requests after a crash. docs/http.md shows how to run it.

mod account;
mod gateway;

use std::env::var;
use std::time::Duration;

use account::Account;
use axum::http::{Response, StatusCode};
use axum::{Extension, Json, Router, body::Bytes, middleware::from_fn, routing};
use onceward::{Attempt, Failure, Keyring, Store};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

async fn charge(
    Extension(attempt): Extension<Attempt>,
    Extension(account): Extension<Account>,
    Json(order): Json<gateway::Order>,
) -> (StatusCode, Json<Value>) {
    let pay = async {
        let hold = attempt.step("hold", |key| gateway::hold(key, &account, &order)).await?;
        attempt.step("capture", |key| gateway::capture(key, &hold)).await
    };
    match pay.await.map_err(|failure: Failure| failure.reason::<String>()) {
        Ok(id) => (StatusCode::CREATED, Json(json!({"id": id, "card": order.card}))),
        Err(Some(declined)) => (StatusCode::PAYMENT_REQUIRED, Json(json!({"error": declined}))),
        Err(None) => (StatusCode::BAD_GATEWAY, Json(json!({"error": "retry with the same key"}))),
    }
}

fn without_card(response: &mut Response<Bytes>) -> Result<(), tower::BoxError> {
    if let Ok(Value::Object(mut body)) = serde_json::from_slice(response.body()) {
        body.remove("card");
        *response.body_mut() = serde_json::to_vec(&body)?.into();
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), tower::BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let settings = Store::builder().encryption(Keyring::from_file(var("KEY_FILE")?)?);
    let store = settings.multi_process(true).open(var("STORE")?)?;

    let layer = onceward_http::IdempotencyLayer::new(store.clone(), account::tenant);
    let layer = layer.keep_requests().redact(without_card);
    let routes = Router::new().route("/charges", routing::post(charge)).route_layer(layer.clone());
    let (second, hour) = (Duration::from_secs(1), Duration::from_secs(3600));
    let reconciler = layer.reconciler(routes.clone()).interval(second).backoff(second, hour);
    reconciler
        .identify(|tenant, parts| _ = parts.extensions.insert(Account::of(tenant)))
        .spawn()?;

    let measured = store.clone();
    let metrics = async move || (measured.stats().await, recorder.render()).1;
    let app = routes.layer(from_fn(account::authenticate)).route("/metrics", routing::get(metrics));
    let listener = tokio::net::TcpListener::bind(var("LISTEN")?).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(async move { _ = terminate.recv().await })
        .await?;
    Ok(store.close().await?)
}
