//! One axum service under `wrk`: bare, behind onceward, and behind a plain Redis check.

use std::process::Command;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::{Router, routing::post};
use onceward::Store;
use onceward_benches::keys::Ttls;
use onceward_benches::load::Measured;
use onceward_benches::peers::redis::{AppendFsync, Redis, claim, complete, multiplexed};
use onceward_benches::scratch;
use onceward_http::IdempotencyLayer;
use redis::aio::MultiplexedConnection;
use tokio::runtime::Runtime;

const ROUNDS: usize = 5;
const SCRIPT: &str = r#"
local sent = 0
local head, tail = wrk.format("POST", "/charges",
  {["Content-Type"] = "application/json", ["Idempotency-Key"] = "@"},
  '{"amount":1000,"currency":"usd","source":"card_1"}'):match("(.*)@(.*)")
function request()
  sent = sent + 1
  return head .. string.format("%08x-0000-4000-8000-%012d", math.random(2^31 - 1), sent) .. tail
end
function done(summary, latency)
  local failed = summary.errors.status + summary.errors.timeout + summary.errors.read
  print(failed, summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, latency:percentile(99.9) / 1e3)
end
"#;

fn service() -> Router {
    Router::new().route("/charges", post(async |_request: String| [b'x'; 256]))
}

/// What services write by hand: no fingerprint, no headers, no fence.
async fn redis_check(
    State(mut redis): State<MultiplexedConnection>,
    request: Request,
    next: Next,
) -> Response {
    let key = request.headers()["idempotency-key"].clone();
    let old = claim(key.as_bytes()).query_async::<Option<Vec<u8>>>(&mut redis).await;
    if let Some(stored) = old.expect("a claim") {
        return Response::new(stored.into());
    }
    let (parts, body) = next.run(request).await.into_parts();
    let body = to_bytes(body, usize::MAX).await.expect("a body");
    complete(key.as_bytes(), &body, Ttls::Day).exec_async(&mut redis).await.expect("a completion");
    Response::from_parts(parts, Body::from(body))
}

fn under_wrk(runtime: Runtime, router: Router) -> Measured {
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).expect("a port");
    let url = format!("http://{}", listener.local_addr().expect("an address"));
    runtime.spawn(axum::serve(listener, router).into_future());
    let directory = scratch();
    let script = directory.path().join("requests.lua");
    std::fs::write(&script, SCRIPT).expect("a script");
    let output =
        Command::new("wrk").args(["-t1", "-c64", "-d4s", "-s"]).arg(script).arg(url).output();
    let output = String::from_utf8(output.expect("cannot run wrk").stdout).expect("text");
    let last_line = output.lines().last().unwrap_or_default();
    let figures: Vec<f64> =
        last_line.split_whitespace().filter_map(|figure| figure.parse().ok()).collect();
    let [0.0, per_second, p50, p99, p999] = figures[..] else {
        panic!("requests failed: {output}")
    };
    Measured { per_second, latency_ms: [p50, p99, p999] }
}

fn main() {
    let bare = |runtime| under_wrk(runtime, service());
    let onceward = |runtime| {
        let directory = scratch();
        let layer = IdempotencyLayer::new(Store::open(&directory).expect("a store"), |_| {
            Some("bench".into())
        });
        under_wrk(runtime, service().layer(layer))
    };
    let redis = |runtime: Runtime| {
        let server = Redis::start(AppendFsync::Always);
        let layer = from_fn_with_state(runtime.block_on(multiplexed(&server.client)), redis_check);
        under_wrk(runtime, service().layer(layer))
    };
    let runtime = || Runtime::new().expect("a runtime");
    onceward_benches::interleave(
        ROUNDS,
        &[
            ("no layer", &|| bare(runtime())),
            ("onceward", &|| onceward(runtime())),
            ("Redis, appendfsync always", &|| redis(runtime())),
        ],
    );
}
