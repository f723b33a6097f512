//! Duplicates that wait for the owner of their key.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use onceward::{ErrorKind, Outcome, Store, internal};
use onceward_testkit::{claimed, fingerprint, poll_once, recovered};

use crate::support::*;

#[tokio::test]
async fn waiters_whose_owners_each_release_cost_linear_work() {
    const WAITERS: u64 = 1000;
    let tenant = Store::in_memory().unwrap().tenant("shop").unwrap();
    let (owner, polls) = (claimed(claim(&tenant, "key")), Arc::new(AtomicU64::new(0)));
    let wait = |_| {
        let (claim, polls) = (tenant.claim("key", fingerprint()).wait(HOUR), polls.clone());
        tokio::spawn(async move {
            let mut claim = pin!(claim.into_future());
            let counted = poll_fn(|context| {
                polls.fetch_add(1, SeqCst);
                claim.as_mut().poll(context)
            });
            claimed(counted.await).release().await.unwrap();
        })
    };
    let waiters: Vec<_> = (0..WAITERS).map(wait).collect();
    while polls.load(SeqCst) < WAITERS {
        tokio::task::yield_now().await;
    }
    owner.release().await.unwrap();
    futures_util::future::try_join_all(waiters).await.unwrap();
    assert!(polls.load(SeqCst) < 50 * WAITERS, "{polls:?}");
}

#[test]
fn a_waiter_that_leaves_does_not_strand_the_others() {
    let tenant = Store::in_memory().unwrap().tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    let wait = |wait| {
        let mut waiter = tenant.claim("key", fingerprint()).wait(wait).into_future();
        assert!(poll_once(&mut waiter).is_pending());
        waiter
    };
    let [cancelled, brief, patient] = [HOUR, Duration::from_millis(100), HOUR].map(wait);
    drop(cancelled);
    assert!(matches!(internal::block_on(brief), Ok(Outcome::InProgress(_))));
    drop(owner);
    drop(recovered(internal::block_on(patient)));
}

#[test]
fn a_waiter_gets_the_result_of_an_owner_that_completes_during_a_close() {
    for ending in ["complete", "release", "abandon"] {
        let store = Store::in_memory().unwrap();
        let tenant = store.tenant("shop").unwrap();
        let owner = claimed(claim(&tenant, "key"));
        let mut waiters =
            [(); 20].map(|()| tenant.claim("key", fingerprint()).wait(HOUR).into_future());
        assert!(waiters.iter_mut().all(|waiter| poll_once(waiter).is_pending()));
        let mut close = store.close().into_future();
        assert!(poll_once(&mut close).is_pending());
        std::thread::scope(|scope| {
            let closed = scope.spawn(|| internal::block_on(close));
            match ending {
                "complete" => owner.complete("done").blocking().unwrap(),
                "release" => owner.release().blocking().unwrap(),
                _ => drop(owner),
            }
            for outcome in internal::block_on(futures_util::future::join_all(waiters)) {
                match outcome {
                    Ok(Outcome::Completed(stored)) => assert_eq!(stored.bytes(), b"done"),
                    other => assert!(
                        ending != "complete" && other.unwrap_err().kind() == ErrorKind::Closed
                    ),
                }
            }
            closed.join().unwrap().unwrap();
        });
    }
}

#[test]
fn the_first_waiter_wakes_the_next_when_it_leaves() {
    let tenant = Store::in_memory().unwrap().tenant("shop").unwrap();
    let _owner = claimed(claim(&tenant, "key"));
    let [mut first, mut next] =
        [(); 2].map(|()| tenant.claim("key", fingerprint()).wait(HOUR).into_future());
    assert!(poll_once(&mut first).is_pending());
    let wakes = Wakes::of_pending(&mut next);
    drop(first);
    assert!(wakes.count() > 0);
}

#[test]
fn a_close_that_times_out_first_lets_each_waiter_take_its_answer() {
    let store = Store::in_memory().unwrap();
    let tenant = store.tenant("shop").unwrap();
    let _owner = claimed(claim(&tenant, "key"));
    let mut waiter = tenant.claim("key", fingerprint()).wait(HOUR).into_future();
    assert!(poll_once(&mut waiter).is_pending());
    let close = store.close().timeout(Duration::ZERO).into_future();
    let (closed, outcome) = internal::block_on(futures_util::future::join(close, waiter));
    assert_eq!(closed.unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(matches!(outcome, Ok(Outcome::InProgress(_))), "{outcome:?}");
}
