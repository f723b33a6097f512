//! Requests that the layer keeps, and that its reconciler finishes.

use std::time::Duration;

use axum::Extension;
use axum::routing::post as on_post;
use http::{HeaderName, StatusCode};
use onceward::{Attempt, ManualClock, Record, Resolution, Status};
use onceward_http::{Disposition, decode_response};
use parking_lot::Mutex;

use super::client::{anonymous, post};
use super::*;
use crate::support::HOUR;

fn reconcile(layer: &IdempotencyLayer, routes: Router) -> onceward_http::Reconciler<Router> {
    layer
        .reconciler(routes)
        .backoff(Duration::ZERO, Duration::ZERO)
        .interval(Duration::from_millis(5))
}

async fn once(
    store: &Store,
    tenant: &str,
    key: &str,
    is_ready: impl Fn(&Record) -> bool,
) -> Record {
    let find = async {
        loop {
            match store.tenant(tenant).unwrap().get(key).await.unwrap().filter(&is_ready) {
                Some(record) => return record,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), find).await.expect("it never happened")
}

fn is_finished(record: &Record) -> bool {
    record.result().is_some()
}

#[tokio::test]
async fn the_same_handler_finishes_a_request_under_the_same_rules_and_without_its_credentials() {
    for version in VERSIONS {
        let (store, seen) = (Store::in_memory().unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let layer = layer_on(&store)
            .keep_request_headers([HeaderName::from_static("x-currency")])
            .fingerprint_headers([HeaderName::from_static("x-shop"), http::header::AUTHORIZATION])
            .classify(
                |parts| {
                    if parts.status == 418 { Disposition::Complete } else { Disposition::Infer }
                },
            )
            .drop_headers([HeaderName::from_static("x-trace")])
            .redact(|response| {
                *response.body_mut() = "redacted".into();
                Ok(())
            });
        let log = seen.clone();
        let handler = async move |Extension(attempt): Extension<Attempt>, request: Request| {
            assert!(attempt.number() > 1, "the first attempt is cut short");
            // Without a wait, its 418 could be the router's.
            tokio::task::yield_now().await;
            let (parts, body) = request.into_parts();
            let mut names = Vec::from_iter(parts.headers.keys().map(HeaderName::as_str));
            names.sort_unstable();
            let (body, identity) =
                (axum::body::to_bytes(body, 99).await.unwrap(), parts.extensions.get::<String>());
            log.lock().push(format!("{} {names:?} {body:?} {identity:?}", parts.uri));
            (StatusCode::IM_A_TEAPOT, [("x-trace", "1"), ("x-order", "7")], "card 4242")
        };
        let routes = Router::new()
            .nest("/v1", Router::new().route("/pay", on_post(handler)).route_layer(layer.clone()));
        let client = listen(version, routes.clone()).await;
        let send = || {
            let headers = ["cookie", "x-api-key", "x-currency", "x-shop"];
            let request = headers
                .into_iter()
                .fold(post("/v1/pay?a=1", "key"), |it, name| it.header(name, name));
            client.send(request, "10 euros")
        };
        let (first, retry) = (send().await, send().await);
        first.assert_problem(500, "outcome-unknown");
        retry.assert_problem(409, "in-progress");
        assert!(first.json()["retryable"] == true && retry.headers.contains_key("retry-after"));
        assert_eq!(store.stats().await.unwrap().in_doubt, 0);
        let kept = once(&store, "alice", "key", |_| true).await;
        assert!(!String::from_utf8_lossy(kept.request().unwrap()).contains("sk_alice"));
        let mut plain = store.reconciler().backoff(Duration::ZERO, HOUR);
        assert!(tokio::time::timeout(Duration::from_millis(50), plain.next()).await.is_err());

        let identify = |tenant: &str, parts: &mut http::request::Parts| {
            _ = parts.extensions.insert(tenant.to_owned())
        };
        let running = reconcile(&layer, routes).identify(identify).spawn().unwrap();
        let record = once(&store, "alice", "key", is_finished).await;
        let stored = decode_response(record.result().unwrap()).unwrap();
        assert_eq!((record.status(), record.request()), (Status::Completed, None));
        assert!(
            stored.body() == "redacted"
                && stored.headers().contains_key("x-order")
                && !stored.headers().contains_key("x-trace")
        );
        let replay = send().await;
        assert!(replay.is_replay() && replay.status == 418);
        let headers = r#"["content-length", "host", "idempotency-key", "x-currency", "x-shop"]"#;
        assert_eq!(*seen.lock(), [format!(r#"/pay?a=1 {headers} b"10 euros" Some("alice")"#)]);
        store.close().await.unwrap();
        running.await.unwrap();
    }
}

#[tokio::test]
async fn routes_that_refuse_a_kept_request_end_no_doubt_and_a_retry_hears_when_it_is_given_up() {
    let wrong_routes: [fn(IdempotencyLayer) -> Router; 6] = [
        |layer| Router::new().route("/", axum::routing::get(async || "no POST")).layer(layer),
        |layer| {
            Router::new().fallback(async || axum::response::Redirect::to("/login")).layer(layer)
        },
        |_| Router::new().fallback(async || "a page without the layer"),
        |layer| Router::new().layer(layer),
        |layer| Router::new().fallback(async || StatusCode::FORBIDDEN).layer(layer),
        |layer| {
            Router::new().fallback(async |_: Extension<String>| "it needs an identity").layer(layer)
        },
    ];
    for routes in wrong_routes {
        let store = Store::in_memory().unwrap();
        let layer = layer_on(&store).keep_requests().classify(|parts| {
            if parts.status.is_client_error() { Disposition::Fail } else { Disposition::Infer }
        });
        let (client, _) =
            serve(Version::HTTP_11, layer.clone(), async |_, _| StatusCode::BAD_GATEWAY).await;
        assert_eq!(client.send(post("/", "key"), "").await.status, 502);
        reconcile(&layer, routes(layer.clone())).max_attempts(3).spawn().unwrap();
        assert_eq!(once(&store, "alice", "key", Record::is_given_up).await.attempt(), 3);
        let retry = client.send(post("/", "key"), "").await;
        retry.assert_problem(500, "outcome-unknown");
        assert_eq!(retry.json()["retryable"], false);

        let given_up = store.given_up(None).await.unwrap().records.remove(0);
        store.resolve(&given_up, Resolution::Complete(b"no response".into())).await.unwrap_err();
        store.resolve(&given_up, Resolution::Retry).await.unwrap();
        assert!(once(&store, "alice", "key", Record::is_given_up).await.attempt() == 5);
    }
}

#[tokio::test]
async fn a_missing_route_ends_no_doubt_about_a_key_with_a_step_or_a_recovery_point() {
    let store = Store::in_memory().unwrap();
    let layer = layer_on(&store).keep_requests().classify(|parts| {
        if parts.status.is_server_error() { Disposition::Infer } else { Disposition::Complete }
    });
    let handler = async |Extension(it): Extension<Attempt>| {
        match it.key() {
            b"step" => it.step("charge", async |_| Ok(())).await.unwrap(),
            _ => it.save_progress("charged").await.unwrap(),
        }
        StatusCode::BAD_GATEWAY
    };
    let routes = Router::new().route("/", on_post(handler)).layer(layer.clone());
    let client = listen(Version::HTTP_11, routes).await;
    reconcile(&layer, Router::new().layer(layer.clone())).max_attempts(2).spawn().unwrap();
    for key in ["step", "recovery-point"] {
        assert_eq!(client.send(post("/", key), "").await.status, 502);
        let record = once(&store, "alice", key, |it| it.is_given_up() || is_finished(it)).await;
        assert_eq!(record.status(), Status::Abandoned, "{key}");
    }
}

#[tokio::test]
async fn a_refusal_that_follows_from_the_replayed_steps_is_stored() {
    let store = Store::in_memory().unwrap();
    let layer = layer_on(&store).keep_requests();
    let handler = async |Extension(it): Extension<Attempt>| {
        it.step("look up the card", async |_| Ok(())).await.unwrap();
        if it.number() == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::NOT_FOUND }
    };
    let routes = Router::new().route("/", on_post(handler)).layer(layer.clone());
    let client = listen(Version::HTTP_11, routes.clone()).await;
    assert_eq!(client.send(post("/", "key"), "").await.status, 502);
    reconcile(&layer, routes).spawn().unwrap();
    let record = once(&store, "alice", "key", |it| it.is_given_up() || is_finished(it)).await;
    assert_eq!((record.status(), record.attempt()), (Status::Failed, 2));
}

#[tokio::test]
async fn each_route_keeps_the_rules_of_its_own_layer() {
    let store = Store::in_memory().unwrap();
    let layer = layer_on(&store).keep_requests();
    let redacting = layer.clone().key_prefix("cards").redact(|response| {
        *response.body_mut() = "redacted".into();
        Ok(())
    });
    let handler = async |Extension(it): Extension<Attempt>| {
        if it.number() == 1 { Err(StatusCode::BAD_GATEWAY) } else { Ok("4242") }
    };
    let routes =
        Router::new().route("/plain", on_post(handler)).layer(layer.clone()).layer(layer.clone());
    let routes = routes.route("/cards", on_post(handler).layer(redacting));
    let client = listen(Version::HTTP_11, routes.clone()).await;
    reconcile(&layer, routes).spawn().unwrap();
    for (path, key, body) in [("/plain", "key", "4242"), ("/cards", "cards:key", "redacted")] {
        client.send(post(path, "key"), "").await;
        let record = once(&store, "alice", key, is_finished).await;
        assert_eq!(decode_response(record.result().unwrap()).unwrap().body(), body);
    }
}

#[tokio::test]
async fn a_webhook_that_was_answered_first_is_never_lost() {
    for first_status in [200, 302, 400, 404, 409, 415, 429, 500] {
        let (store, gate) = (Store::in_memory().unwrap(), Arc::new(tokio::sync::Semaphore::new(0)));
        let (layer, runs) =
            (IdempotencyLayer::webhook(store.clone(), "stripe").answer_first(), Runs::default());
        let layer = layer.classify(|parts| Disposition::of(parts.status));
        let own_gate = gate.clone();
        let handler = move |run, _| {
            let gate = own_gate.clone();
            async move {
                // A handler that fails at once must not free the key either.
                if first_status == 200 {
                    drop(gate.acquire().await);
                }
                StatusCode::from_u16(if run == 1 { first_status } else { 200 }).unwrap()
            }
        };
        let routes = runs.router(handler).layer(layer.clone());
        let client = listen(Version::HTTP_11, routes.clone()).await;
        let deliver = || client.send(anonymous("/", "unused").header("webhook-id", "evt"), "{}");
        assert_eq!(deliver().await.status, 200);
        gate.add_permits(1);
        once(&store, "stripe", "evt", |it| it.status() != Status::InProgress).await;
        assert_eq!((deliver().await.status, runs.count()), (200, 1));

        reconcile(&layer_on(&store), Router::new()).spawn().unwrap();
        reconcile(&IdempotencyLayer::webhook(store.clone(), "slack"), Router::new())
            .spawn()
            .unwrap();
        reconcile(&layer, routes).spawn().unwrap();
        let record = once(&store, "stripe", "evt", is_finished).await;
        let attempts = if first_status == 200 { 1 } else { 2 };
        assert_eq!(
            (record.status(), record.attempt(), runs.count()),
            (Status::Completed, attempts, attempts)
        );
    }
}

#[tokio::test]
async fn a_retry_whose_record_needs_a_missing_key_is_not_told_that_nothing_was_done() {
    let directory = crate::support::scratch();
    let open = |key| crate::encryption::with_key([key; 32]).open(&directory).unwrap();
    let pay = async |store: &Store| {
        serve(Version::HTTP_11, layer_on(store), numbered).await.0.send(post("/", "key"), "").await
    };
    let store = open(1);
    pay(&store).await.assert_fresh(200);
    store.close().await.unwrap();

    let store = open(2);
    assert_eq!(store.health().await.unwrap_err().kind(), onceward::ErrorKind::Encryption);
    let retry = pay(&store).await;
    retry.assert_problem(503, "store-unavailable");
    assert!(
        retry.json()["detail"]
            .as_str()
            .unwrap()
            .contains("an earlier one with its key may have been")
    );
    store.tenant("alice").unwrap().forget("key").await.unwrap();
    store.health().await.unwrap();
}

#[tokio::test]
async fn two_keys_on_a_route_that_keeps_requests_are_refused_before_the_handler_runs() {
    for (outer_keeps, inner_keeps) in [(true, false), (false, true), (true, true)] {
        let (store, runs) = (Store::in_memory().unwrap(), Runs::default());
        let layer = |keeps| if keeps { layer_on(&store).keep_requests() } else { layer_on(&store) };
        let inner = layer(inner_keeps).key_from(|_, _| Ok(Some("order".into())));
        let routes = runs.router(numbered).layer(inner).layer(layer(outer_keeps));
        let client = listen(Version::HTTP_11, routes).await;
        client.send(post("/", "key"), "").await.assert_problem(500, "misconfigured");
        assert_eq!((runs.count(), store.stats().await.unwrap().usage.keys), (0, 0));
    }
}

#[tokio::test]
async fn an_outer_layer_that_took_no_key_does_not_take_the_reconcilers_claim() {
    let store = Store::in_memory().unwrap();
    let inner = layer_on(&store).keep_requests().redact(|response| {
        *response.body_mut() = "redacted".into();
        Ok(())
    });
    let outer = layer_on(&store).keep_requests().key_from(|_, _| Ok(None)).key_optional();
    let handler = async |Extension(it): Extension<Attempt>| {
        if it.number() == 1 { Err(StatusCode::BAD_GATEWAY) } else { Ok("4242") }
    };
    let routes = Router::new().route("/", on_post(handler)).layer(inner.clone()).layer(outer);
    listen(Version::HTTP_11, routes.clone()).await.send(post("/", "key"), "").await;
    let identify = |_: &str, parts: &mut http::request::Parts| {
        parts.headers = post("/", "key").headers_ref().unwrap().clone();
    };
    reconcile(&inner, routes).identify(identify).spawn().unwrap();
    let record = once(&store, "alice", "key", is_finished).await;
    assert_eq!(decode_response(record.result().unwrap()).unwrap().body(), "redacted");
}

#[tokio::test]
async fn a_client_hears_no_refusal_of_a_request_that_the_reconciler_will_carry_out() {
    for status in [307, 401, 413, 429] {
        let layer = layer_on(&Store::in_memory().unwrap()).keep_requests();
        let passes_it_on = move |_, _| async move {
            tokio::task::yield_now().await;
            StatusCode::from_u16(status).unwrap()
        };
        let (client, _) = serve(Version::HTTP_11, layer, passes_it_on).await;
        client.send(post("/", "key"), "").await.assert_problem(409, "in-progress");
    }
}

#[tokio::test]
async fn handlers_that_hang_keep_their_keys_and_hold_up_no_other_for_long() {
    let clock = ManualClock::new();
    let store = Store::builder().clock(clock.clone()).in_memory().unwrap();
    let layer = layer_on(&store).keep_requests();
    let handler = async |Extension(it): Extension<Attempt>| match (it.number(), it.key()) {
        (1, _) => StatusCode::BAD_GATEWAY,
        (_, b"hangs") => std::future::pending().await,
        _ => StatusCode::OK,
    };
    let routes = Router::new().route("/", on_post(handler)).layer(layer.clone());
    let client = listen(Version::HTTP_11, routes.clone()).await;
    reconcile(&layer, routes).concurrency(1).spawn().unwrap();
    client.send(post("/", "hangs"), "").await;
    once(&store, "alice", "hangs", |it| it.attempt() == 2).await;
    client.send(post("/", "healthy"), "").await;
    clock.advance(HOUR / 12);
    once(&store, "alice", "healthy", is_finished).await;
    let hanging = once(&store, "alice", "hangs", |_| true).await;
    assert_eq!((hanging.status(), hanging.attempt()), (Status::InProgress, 2));
}

#[tokio::test]
async fn an_event_that_finds_the_layer_overloaded_is_left_to_the_reconciler() {
    let store = Store::in_memory().unwrap();
    let layer =
        IdempotencyLayer::webhook(store.clone(), "github").answer_first().max_background_bytes(0);
    let handler = async |Extension(it): Extension<Attempt>| {
        if it.key() == b"slow" {
            std::future::pending().await
        }
    };
    let routes = Router::new().route("/", on_post(handler)).layer(layer.clone());
    let client = listen(Version::HTTP_11, routes.clone()).await;
    for id in ["slow", "next"] {
        assert_eq!(
            client.send(anonymous("/", "unused").header("webhook-id", id), "").await.status,
            200
        );
    }
    once(&store, "github", "next", |it| it.status() == Status::Abandoned).await;
    reconcile(&layer, routes).spawn().unwrap();
    once(&store, "github", "next", is_finished).await;
}

#[tokio::test]
async fn a_kept_request_leaves_room_for_its_steps() {
    let layer = layer_on(&Store::in_memory().unwrap()).keep_requests();
    let (client, _) = serve(Version::HTTP_11, layer, numbered).await;
    client.send(post("/", "fits"), vec![0; 1 << 20]).await.assert_fresh(200);
    client.send(post("/", "key"), vec![0; 1_100_000]).await.assert_problem(413, "body-too-large");
}

#[tokio::test]
async fn a_second_reconciler_for_the_same_keys_is_refused_while_the_first_runs() {
    let store = Store::in_memory().unwrap();
    let start = |layer: IdempotencyLayer| layer.reconciler(Router::<()>::new()).spawn();
    let webhook = |sender| IdempotencyLayer::webhook(store.clone(), sender);
    let first = start(layer_on(&store)).unwrap();
    let elsewhere = layer_on(&Store::in_memory().unwrap());
    for other_keys in [elsewhere, webhook("stripe"), webhook("slack")] {
        start(other_keys).unwrap();
    }
    for refused in [layer_on(&store).key_prefix("refunds"), webhook("stripe"), webhook("")] {
        assert_eq!(start(refused).unwrap_err().kind(), onceward::ErrorKind::InvalidInput);
    }
    first.abort();
    first.await.unwrap_err();
    start(layer_on(&store)).unwrap();
}
