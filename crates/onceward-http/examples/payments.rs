//! A payments service whose charges are safe to retry.
//!
//!     cargo run --release --example payments -- --data DIR --listen 127.0.0.1:8080
//!     curl -i 127.0.0.1:8080/v1/charges -H 'Authorization: Bearer sk_alice' \
//!          -H 'Idempotency-Key: order-1' -d amount=1000
//!
//! Each charge is printed as a line. That stands for the call to a card network.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::Listener;
use axum::{Extension, Form, Json, Router};
use clap::Parser;
use metrics_exporter_prometheus::PrometheusBuilder;
use onceward::{Attempt, Keyring, Store};
use onceward_http::{Disposition, IdempotencyLayer};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

const CARD_LIMIT_CENTS: u32 = 1_000_000;

#[derive(Parser)]
struct Args {
    /// The store: a directory, or a postgres:// or redis:// URL that replicas share
    #[arg(long, value_name = "DIR")]
    data: String,
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// On a shared store, how long after a replica dies its claims count as abandoned
    #[arg(long, default_value_t = 10)]
    lease_seconds: u64,
    /// Encrypts the stored responses with the keys in this file
    #[arg(long, value_name = "FILE")]
    key_file: Option<std::path::PathBuf>,
}

#[derive(Deserialize)]
struct Charge {
    amount: u32,
    /// These make the card network slow, before and after it charges, to try retries and crashes on.
    #[serde(default)]
    connect_ms: u16,
    #[serde(default)]
    delay_ms: u16,
}

/// The cents that this process has charged to each account.
type Totals = Arc<Mutex<HashMap<String, u64>>>;

/// Stands for authentication: the secret `sk_alice` is the account `alice`.
fn account(headers: &HeaderMap) -> Option<String> {
    Some(headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer sk_")?.to_owned())
}

async fn read_charge(request: Request) -> Result<Charge, Response> {
    let content_type = request.headers().get(CONTENT_TYPE);
    if content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json")) {
        Ok(Json::from_request(request, &()).await.map_err(IntoResponse::into_response)?.0)
    } else {
        Ok(Form::from_request(request, &()).await.map_err(IntoResponse::into_response)?.0)
    }
}

async fn pause(ms: u16) {
    if ms > 0 {
        tokio::time::sleep(Duration::from_millis(ms.into())).await;
    }
}

async fn charge(
    State(totals): State<Totals>,
    Extension(attempt): Extension<Attempt>,
    request: Request,
) -> Response {
    let account = account(request.headers()).unwrap_or_default();
    let key = request.headers().get("idempotency-key").cloned();
    let Charge { amount, connect_ms, delay_ms } = match read_charge(request).await {
        Ok(charge) => charge,
        // Nothing was done, so the client may mend the request and keep its key.
        Err(invalid) => return (Extension(Disposition::Release), invalid).into_response(),
    };
    if amount > CARD_LIMIT_CENTS {
        let declined = json!({"error": {"type": "card_error", "code": "card_declined"}});
        return (StatusCode::PAYMENT_REQUIRED, Json(declined)).into_response();
    }
    pause(connect_ms).await;
    let id = format!("ch_{}", attempt.downstream_key());
    println!("charged {id} amount={amount} account={account:?} key={:?}", key.as_slice());
    *totals.lock().entry(account).or_default() += u64::from(amount);
    pause(delay_ms).await;
    (StatusCode::CREATED, Json(json!({"id": id, "object": "charge", "amount": amount})))
        .into_response()
}

async fn balance(State(totals): State<Totals>, headers: HeaderMap) -> Result<Response, StatusCode> {
    let account = account(&headers).ok_or(StatusCode::UNAUTHORIZED)?;
    let charged = totals.lock().get(&account).copied().unwrap_or_default();
    Ok(Json(json!({"object": "balance", "charged": charged})).into_response())
}

async fn open(args: &Args) -> onceward::Result<Store> {
    let lease = Duration::from_secs(args.lease_seconds);
    let mut store = Store::builder();
    if let Some(path) = &args.key_file {
        store = store.encryption(Keyring::from_file(path)?);
    }
    match args.data.split_once("://") {
        Some((scheme, _)) if scheme.starts_with("redis") => {
            onceward_redis::builder(&args.data).store(store).lease(lease).connect().await
        }
        Some(_) => onceward_postgres::builder(&args.data).store(store).lease(lease).connect().await,
        None => store.multi_process(true).open(&args.data),
    }
}

fn operations(store: Store) -> Result<Router, Box<dyn Error>> {
    let recorder = PrometheusBuilder::new().install_recorder()?;
    let upkeep = recorder.clone();
    // Without it, histogram samples pile up until the next scrape.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    let metrics = async move |State(store): State<Store>| {
        // This sets the gauges. If it fails, /health says why.
        let _ = store.stats().await;
        recorder.render()
    };
    let health = async |State(store): State<Store>| match store.health().await {
        Ok(()) => (StatusCode::OK, "ok".to_owned()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{:?}", error.kind())),
    };
    Ok(Router::new()
        .route("/metrics", get(metrics))
        .route("/health", get(health))
        .with_state(store))
}

/// A listener that closes before axum ends the open connections. Otherwise their clients could
/// connect to this process again, and be cut off a second time.
struct UntilSignal {
    /// Dropping the sender starts the shutdown.
    open: Option<(TcpListener, oneshot::Sender<()>)>,
    terminate: Signal,
    interrupt: Signal,
}

impl Listener for UntilSignal {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        if let Some((listener, _)) = &mut self.open {
            tokio::select! {
                connection = Listener::accept(listener) => return connection,
                _ = self.terminate.recv() => {}
                _ = self.interrupt.recv() => {}
            }
        }
        self.open = None;
        std::future::pending().await
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.open.as_ref().ok_or(io::ErrorKind::NotConnected)?.0.local_addr()
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let store = open(&args).await?;
    let app = Router::new()
        .route("/v1/charges", post(charge))
        .route("/v1/balance", get(balance))
        .route_layer(IdempotencyLayer::new(store.clone(), |parts| account(&parts.headers)))
        .with_state(Totals::default())
        .merge(operations(store.clone())?);

    // The next release listens on the same port before this one stops.
    let socket = if args.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true).and_then(|()| socket.set_reuseport(args.listen.port() != 0))?;
    let listener = socket.bind(args.listen).and_then(|()| socket.listen(1024))?;
    let (terminate, interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (closed, has_closed) = oneshot::channel();
    println!("listening on {}", listener.local_addr()?);
    let listener = UntilSignal { open: Some((listener, closed)), terminate, interrupt };
    axum::serve(listener, app).with_graceful_shutdown(async { _ = has_closed.await }).await?;
    // Handlers whose clients have left are still at work.
    Ok(store.close().await?)
}
