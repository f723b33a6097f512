//! Duplicates, panics, and clients that leave.

use std::time::Duration;

use axum::error_handling::HandleErrorLayer;
use http::StatusCode;
use onceward::{Attempt, ManualClock};
use onceward_testkit::disk::SimDisk;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::client::post;
use super::*;
use crate::support::{HOUR, on_simulated_disk};

/// Holds up a handler's first run until it is opened.
#[derive(Clone)]
struct Gate(Arc<Semaphore>);

impl Gate {
    fn new() -> Self {
        Self(Semaphore::new(0).into())
    }

    fn router(&self, runs: &Runs) -> Router {
        let gate = self.clone();
        runs.router(move |run, request| {
            let gate = gate.clone();
            async move {
                if run == 1 {
                    let _closed = gate.0.acquire().await;
                }
                numbered(run, request).await
            }
        })
    }

    fn open(&self) {
        self.0.close();
    }
}

async fn until(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.expect("it never happened");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_duplicates_run_the_handler_once() {
    for version in VERSIONS {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let _ = rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: Some(8192).max(limit.current), ..limit },
        );
        for wait in [Duration::ZERO, HOUR] {
            let (gate, runs, store) = (Gate::new(), Runs::default(), Store::in_memory().unwrap());
            let arrivals = Runs::default();
            let counted = arrivals.clone();
            let layer = IdempotencyLayer::new(store.clone(), move |_| {
                counted.0.fetch_add(1, SeqCst);
                Some("alice".into())
            });
            let client = listen(version, gate.router(&runs).layer(layer.wait(wait))).await;
            let senders: Vec<_> =
                (0..1000).map(|_| tokio::spawn(client.send(post("/", "key"), ""))).collect();
            until(async || arrivals.count() == 1000).await;
            until(async || !wait.is_zero() || store.stats().await.unwrap().in_progress == 999)
                .await;
            gate.open();
            let replies = futures_util::future::try_join_all(senders).await.unwrap();
            let duplicates = replies.iter().filter(|reply| match wait {
                HOUR => reply.is_replay() && reply.body == "run 1",
                _ => {
                    reply.status == 409
                        && reply.is_problem("in-progress")
                        && reply.headers.contains_key("retry-after")
                }
            });
            assert_eq!((duplicates.count(), runs.count()), (999, 1));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_response_waits_for_the_disk() {
    for version in VERSIONS {
        let (gate, runs, disk) = (Gate::new(), Runs::default(), SimDisk::new(0));
        let store = on_simulated_disk(&disk).unwrap();
        let client = listen(version, gate.router(&runs).layer(layer_on(&store))).await;
        let sender = tokio::spawn(client.send(post("/", "key"), ""));
        until(async || runs.count() == 1).await;
        let stall = crate::disk_faults::stall_syncs(&disk);
        gate.open();
        sleep(Duration::from_millis(100)).await;
        let answered_early = sender.is_finished();
        drop(stall);
        sender.await.unwrap().assert_fresh(200);
        assert!(!answered_early);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_leaves_does_not_cancel_the_handler() {
    for version in VERSIONS {
        let (gate, runs) = (Gate::new(), Runs::default());
        let client = listen(version, gate.router(&runs).layer(layer().wait(HOUR))).await;
        let sender = tokio::spawn(client.send(post("/", "key"), ""));
        until(async || runs.count() == 1).await;
        sender.abort();
        sleep(Duration::from_millis(100)).await;
        gate.open();
        let retry = client.send(post("/", "key"), "").await;
        assert!(retry.is_replay() && retry.body == "run 1", "{retry:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outer_timeout_does_not_cancel_the_handler() {
    for version in VERSIONS {
        let (gate, runs, layer) = (Gate::new(), Runs::default(), layer().wait(HOUR));
        let timeout = tower::ServiceBuilder::new()
            .layer(HandleErrorLayer::new(async |_| StatusCode::GATEWAY_TIMEOUT))
            .timeout(Duration::from_millis(200));
        let router = gate.router(&runs).layer(layer);
        let hasty = listen(version, router.clone().layer(timeout)).await;
        while runs.count() == 0 {
            assert_eq!(hasty.send(post("/", "key"), "").await.status, 504);
        }
        gate.open();
        let retry = listen(version, router).await.send(post("/", "key"), "").await;
        assert!(retry.is_replay() && retry.body == "run 1", "{retry:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_panic_the_handler_runs_only_if_it_may_resume() {
    for version in VERSIONS {
        let handler = async |_, request: Request| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            let Some(progress) = attempt.progress() else {
                attempt.save_progress("charged").await.unwrap();
                std::panic::resume_unwind(Box::new("a bug in the handler"));
            };
            format!("attempt {} found {}", attempt.number(), progress.escape_ascii())
        };
        let layer = layer();
        let (client, runs) = serve(version, layer.clone(), handler).await;
        for _ in 0..3 {
            client.send(post("/", "key"), "").await.assert_problem(500, "outcome-unknown");
        }
        assert_eq!(runs.count(), 1);
        let (resuming, _) = serve(version, layer.resume(), handler).await;
        let resumed = resuming.send(post("/", "key"), "").await;
        assert_eq!(resumed.body, "attempt 2 found charged");
        client.send(post("/", "key"), "").await.assert_replays(&resumed);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hung_handler_loses_its_lease() {
    for version in VERSIONS {
        let (gate, runs, clock) = (Gate::new(), Runs::default(), ManualClock::new());
        let store = Store::builder().clock(clock.clone()).in_memory().unwrap();
        let client = listen(version, gate.router(&runs).layer(layer_on(&store).lease(HOUR))).await;
        tokio::spawn(client.send(post("/", "key"), ""));
        until(async || runs.count() == 1).await;
        client.send(post("/", "key"), "").await.assert_problem(409, "in-progress");
        clock.advance(HOUR);
        client.send(post("/", "key"), "").await.assert_problem(500, "outcome-unknown");
    }
}
