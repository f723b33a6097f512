//! What a handler's status does to its key behind the HTTP layer.
#![allow(missing_docs)]

use std::convert::Infallible;
use std::time::Duration;

use futures_lite::future::yield_now;
use http::{Request, Response};
use onceward::internal::block_on;
use onceward::{Attempt, ErrorKind, Resolution, RunError, Status, Store};
use onceward_http::{Body, Disposition, IdempotencyLayer, encode_response};
use tower::{Layer, ServiceExt};

use super::recovery::{eager, next_claim};
use super::{LONG, Open};

/// What the handler does before it answers.
#[derive(Clone, Copy)]
enum Work {
    Nothing,
    Waits,
    FailsInAStep,
}

/// Returns the status, and the attempt if the handler ran.
fn post(layer: &IdempotencyLayer, key: &str, work: Work, status: u16) -> (u16, Option<u32>) {
    let handler = tower::service_fn(move |request: Request<Body>| async move {
        let attempt = request.extensions().get::<Attempt>().unwrap().clone();
        match work {
            Work::Nothing => {}
            Work::Waits => yield_now().await,
            Work::FailsInAStep => {
                attempt.step("charge", async |_| Err::<(), _>("cut off".into())).await.unwrap_err();
            }
        }
        let response = Response::builder().status(status).extension(attempt.number());
        Ok::<_, Infallible>(response.body(String::new()).unwrap())
    });
    let request = Request::post("/").header("idempotency-key", key).header("webhook-id", key);
    let Ok(response) =
        block_on(layer.layer(handler).oneshot(request.body(Body::default()).unwrap()));
    (response.status().as_u16(), response.extensions().get().copied())
}

fn layer(store: &Store) -> IdempotencyLayer {
    IdempotencyLayer::new(store.clone(), |_| Some("shop".into()))
}

fn read(store: &Store, key: &str) -> onceward::Record {
    store.tenant("shop").unwrap().get(key).blocking().unwrap().unwrap()
}

fn keys_in_doubt(store: &Store) -> u64 {
    super::records::all_pages(|after| store.unfinished(LONG, after)).len() as u64
}

const OUTCOME_UNKNOWN: (u16, Option<u32>) = (500, None);

pub fn a_status_that_is_passed_on_leaves_the_key_in_doubt(open: Open<'_>) {
    let store = open(Store::builder());
    let classified = layer(&store).classify(|parts| Disposition::of(parts.status));
    for (name, layer) in [("plain", layer(&store)), ("classified", classified)] {
        for status in [307, 401, 405, 429, 503] {
            let key = format!("{name}-{status}");
            assert_eq!(post(&layer, &key, Work::Waits, status), (status, Some(1)));
            assert_eq!(post(&layer, &key, Work::Waits, 200), OUTCOME_UNKNOWN, "{key}");
        }
    }
    assert_eq!(keys_in_doubt(&store), 10);
}

pub fn an_error_while_a_step_is_open_leaves_the_key_in_doubt_with_its_steps(open: Open<'_>) {
    let store = open(Store::builder());
    let classified = layer(&store).classify(|parts| Disposition::of(parts.status));
    for (key, layer, status) in [("502", layer(&store), 502), ("402", classified, 402)] {
        post(&layer, key, Work::FailsInAStep, status);
        let record = read(&store, key);
        assert_eq!((record.status(), record.steps().len()), (Status::Abandoned, 1));
        store.resolve(&record, Resolution::Forget).blocking().unwrap();
    }
    let with_request = layer(&store).store_request(|_, _| Vec::new());
    for (key, layer, expected) in [
        ("plain", layer(&store), Status::Failed),
        ("resumes", layer(&store).resume(), Status::Abandoned),
        ("stores", with_request, Status::Abandoned),
    ] {
        post(&layer, key, Work::Waits, 500);
        assert_eq!(read(&store, key).status(), expected, "{key}");
    }
}

pub fn a_key_that_is_turned_away_raises_no_alert_and_ends_no_doubt(open: Open<'_>) {
    let store = open(Store::builder());
    post(&layer(&store), "shed", Work::Nothing, 429);
    assert_eq!(post(&layer(&store), "shed", Work::Nothing, 200), OUTCOME_UNKNOWN);
    let (shed, stats) = (read(&store, "shed"), store.stats().blocking().unwrap());
    let kept_for = shed.expires_at().unwrap().duration_since(shed.status_since()).unwrap();
    assert_eq!(kept_for, Duration::from_secs(24 * 3600));
    assert_eq!((keys_in_doubt(&store), stats.keys_in_doubt, stats.in_doubt), (0, 0, 0));
    assert_eq!(post(&layer(&store).resume(), "shed", Work::Nothing, 200), (200, Some(2)));

    post(&layer(&store), "cut-off", Work::Waits, 504);
    for status in [429, 405] {
        post(&layer(&store).resume(), "cut-off", Work::Nothing, status);
        assert_eq!((keys_in_doubt(&store), read(&store, "cut-off").expires_at()), (1, None));
    }
}

pub fn a_webhook_runs_again_after_an_error_and_not_after_a_time_out(open: Open<'_>) {
    let store = open(Store::builder());
    let webhook = IdempotencyLayer::webhook(store.clone(), "shop");
    for (attempt, status) in (1..).zip([500, 400, 429, 302, 503]) {
        assert_eq!(post(&webhook, "refused", Work::Waits, status), (status, Some(attempt)));
    }
    assert!(keys_in_doubt(&store) == 0 && read(&store, "refused").expires_at().is_some());

    for (key, work, status) in [("timed-out", Work::Waits, 504), ("step", Work::FailsInAStep, 500)]
    {
        post(&webhook, key, work, status);
        assert_eq!(post(&webhook, key, Work::Waits, 200), OUTCOME_UNKNOWN);
        assert_eq!(post(&webhook.clone().resume(), key, Work::Waits, 200), (200, Some(2)));
    }
}

pub fn nobody_stores_a_result_that_the_keys_reader_cannot_replay(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    post(&layer(&store).store_request(|_, _| Vec::new()), "http", Work::Waits, 504);
    let ran = next_claim(&mut eager(&tenant)).run(async |_| -> Result<(), _> { panic!("it ran") });
    assert!(
        matches!(block_on(ran), Err(RunError::Store(it)) if it.kind() == ErrorKind::InvalidInput)
    );
    let completed = next_claim(&mut eager(&tenant)).complete("{}").blocking();
    assert_eq!(completed.unwrap_err().kind(), ErrorKind::InvalidInput);

    tenant.run("typed", &(), async |_| Err::<(), _>("down".into())).blocking().unwrap_err();
    let (json, response) = (b"null".to_vec(), encode_response(&Response::new("paid")));
    for (key, wrong, right) in [("http", &json, &response), ("typed", &response, &json)] {
        let resolve = |result: &Vec<u8>| {
            store.resolve(&read(&store, key), Resolution::Complete(result.clone())).blocking()
        };
        assert_eq!(resolve(wrong).unwrap_err().kind(), ErrorKind::InvalidInput);
        resolve(right).unwrap();
    }
    assert_eq!(post(&layer(&store), "http", Work::Nothing, 500), (200, None));
}

pub fn a_retry_of_an_erased_request_runs_nothing(open: Open<'_>) {
    let store = open(Store::builder());
    let webhook = IdempotencyLayer::webhook(store.clone(), "shop");
    for (layer, key, status) in [(layer(&store), "request", 410), (webhook, "event", 200)] {
        assert_eq!(post(&layer, key, Work::Waits, 201), (201, Some(1)));
        assert!(store.tenant("shop").unwrap().erase(key).blocking().unwrap());
        assert_eq!(post(&layer, key, Work::Waits, 201), (status, None));
    }
}
