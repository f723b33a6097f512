//! The layer beside time-outs, extractors, other copies of itself, and impatient clients.

use std::time::Duration;

use axum::Json;
use http::StatusCode;
use onceward::ManualClock;
use tokio::sync::Semaphore;
use tower::ServiceExt;
use tower_http::timeout::TimeoutLayer;

use super::client::{anonymous, post};
use super::*;
use crate::support::HOUR;

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test(flavor = "multi_thread")]
async fn a_timeout_inside_the_layer_leaves_the_outcome_unknown() {
    for status in [408, 503, 504] {
        let runs = Runs::default();
        let timeout = TimeoutLayer::with_status_code(
            StatusCode::from_u16(status).unwrap(),
            Duration::from_millis(20),
        );
        let router = runs.router(async |_, _| tokio::time::sleep(HOUR).await);
        let client = listen(Version::HTTP_11, router.layer(timeout).layer(layer())).await;
        client.send(post("/", "key"), "").await.assert_fresh(status);
        for _ in 0..2 {
            client.send(post("/", "key"), "").await.assert_problem(500, "outcome-unknown");
        }
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_layers_that_disagree_about_one_key_are_refused_before_the_handler() {
    let inner_settings: [fn(IdempotencyLayer) -> IdempotencyLayer; 6] = [
        |layer| layer.ttl(HOUR),
        |layer| layer.lease(HOUR),
        |layer| layer.resume(),
        |layer| layer.fingerprint_without(["/note"]),
        |layer| layer.classify(|_| onceward_http::Disposition::Abandon),
        |_| layer().ttl(MINUTE),
    ];
    for inner in inner_settings {
        let (runs, outer) = (Runs::default(), layer().ttl(MINUTE));
        let router = runs.router(numbered).layer(inner(outer.clone())).layer(outer);
        let client = listen(Version::HTTP_11, router).await;
        for _ in 0..2 {
            let refused = client.send(post("/", "key"), "").await;
            refused.assert_problem(500, "misconfigured");
            assert!(!refused.is_replay());
        }
        assert_eq!(runs.count(), 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_layers_that_agree_act_as_one() {
    let (runs, store) = (Runs::default(), Store::in_memory().unwrap());
    let router = runs.router(numbered).layer(layer_on(&store)).layer(layer_on(&store));
    let client = listen(Version::HTTP_11, router).await;
    let first = client.send(post("/", "key"), "").await;
    first.assert_fresh(200);
    client.send(post("/", "key"), "").await.assert_replays(&first);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_inner_layer_with_a_key_of_its_own_keeps_it_for_its_own_ttl() {
    let (runs, clock) = (Runs::default(), ManualClock::new());
    let store = Store::builder().clock(clock.clone()).in_memory().unwrap();
    let inner = layer_on(&store).header("order-id".parse().unwrap()).ttl(HOUR);
    let router = runs.router(numbered).layer(inner).layer(layer_on(&store).ttl(MINUTE));
    let client = listen(Version::HTTP_11, router).await;
    let send = async || client.send(post("/", "key").header("order-id", "order-1"), "").await;
    let first = send().await;
    clock.advance(10 * MINUTE);
    send().await.assert_replays(&first);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_was_turned_away_can_be_corrected_under_the_same_key() {
    let pay = async |Json(amount): Json<u32>| format!("paid {amount}");
    let router = Router::new()
        .route("/pay", axum::routing::post(pay))
        .route("/old", axum::routing::post(async || axum::response::Redirect::temporary("/pay")))
        .route("/older", axum::routing::post(async || axum::response::Redirect::permanent("/pay")));
    let client = listen(Version::HTTP_11, router.layer(layer())).await;
    let json = |path, key: &str| post(path, key).header("content-type", "application/json");
    for (status, request, body) in [
        (307, json("/old", "307"), "10"),
        (308, json("/older", "308"), "10"),
        (405, json("/pay", "405").method("PATCH"), "10"),
        (415, post("/pay", "415"), "10"),
        (400, json("/pay", "400"), "10 euros"),
        (422, json("/pay", "422"), "{\"amount\":"),
    ] {
        client.send(request, body).await.assert_fresh(status);
        let corrected = client.send(json("/pay", &status.to_string()), "10").await;
        assert_eq!((corrected.status, &corrected.body[..]), (200, &b"paid 10"[..]), "{status}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_400_for_a_body_that_the_handler_may_have_read_is_stored() {
    let declined = async |_, _| StatusCode::BAD_REQUEST;
    let (client, _) = serve(Version::HTTP_11, layer(), declined).await;
    for (key, encoding, body) in [
        ("valid", None, "{}"),
        ("empty", None, ""),
        ("marked", None, "\u{feff}{}"),
        ("compressed", Some("gzip"), "\x1f"),
    ] {
        let request = || {
            let request = post("/", key).header("content-type", "application/json");
            encoding.into_iter().fold(request, |it, name| it.header("content-encoding", name))
        };
        let first = client.send(request(), body).await;
        client.send(request(), body).await.assert_replays(&first);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_reads_as_an_error_to_clients_that_only_look_at_the_body() {
    let (client, _) = serve(Version::HTTP_11, layer(), numbered).await;
    client.send(post("/", "key"), "one").await;
    let reused = client.send(post("/", "key"), "two").await.json();
    assert_eq!(reused["error"]["type"], "idempotency_error");
    assert_eq!(reused["error"]["message"], reused["detail"]);
    assert_eq!(client.send(anonymous("/", "key"), "").await.headers["www-authenticate"], "Bearer");
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_whose_clients_have_left_are_bounded_and_finish() {
    let (runs, store) = (Runs::default(), Store::in_memory().unwrap());
    let gate = Arc::new(Semaphore::new(1));
    let closed = gate.clone();
    let handler = move |_, _| {
        let gate = closed.clone();
        async move {
            gate.acquire().await.map(|permit| permit.forget()).ok();
            vec![7; 1 << 20]
        }
    };
    let router = runs.router(handler).layer(layer_on(&store));
    let send = |key: &str| router.clone().oneshot(post("/", key).body(String::new()).unwrap());
    assert_eq!(send("first").await.unwrap().status(), 200);

    let mut refused = None;
    while refused.is_none() && runs.count() < 400 {
        let before = runs.count();
        let started = async {
            while runs.count() == before {
                tokio::task::yield_now().await;
            }
        };
        let response = send(&before.to_string());
        refused = tokio::select! { response = response => response.ok(), () = started => None };
    }
    assert_eq!(refused.map(|response| response.status().as_u16()), Some(503));
    assert_eq!(send("first").await.unwrap().headers()["idempotent-replayed"], "true");

    gate.close();
    crate::support::eventually(|| store.stats().blocking().unwrap().usage.open_claims == 0);
    assert_eq!(store.stats().await.unwrap().usage.keys, u64::from(runs.count()));
    assert!(store.unfinished(Duration::ZERO, None).await.unwrap().records.is_empty());
    assert_eq!(send(&runs.count().to_string()).await.unwrap().status(), 200);
}
