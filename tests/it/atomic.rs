//! The atomic call beside other owners, a close and the store's counts.

use std::task::Poll;
use std::time::Duration;

use onceward::{Atomic, AtomicOp, ClaimOp, ErrorKind, Quota, Result, Store, Transaction, internal};
use onceward_testkit::{claimed, fingerprint, poll_once};

use crate::support::*;

type AddRow = fn(&mut Transaction<'_>) -> Result<&'static str>;

fn add_row(claim: ClaimOp) -> AtomicOp<AddRow> {
    claim.atomically(|tables| tables.put("rows", "row", "").map(|()| "added"))
}

#[test]
fn it_waits_for_an_ordinary_owner_and_for_nothing_else() {
    let tenant = in_memory(Store::builder()).tenant("shop").unwrap();
    let call = |key, wait| add_row(tenant.claim(key, fingerprint()).wait(wait));
    let [completing, releasing, vanishing] = ["completed", "released", "abandoned"].map(|key| {
        let owner = claimed(claim(&tenant, key));
        let impatient = call(key, Duration::from_millis(10)).blocking();
        assert!(matches!(impatient, Ok(Atomic::InProgress(_))));
        let mut waiter = call(key, HOUR).into_future();
        assert!(poll_once(&mut waiter).is_pending());
        (owner, waiter)
    });

    completing.0.complete("first").blocking().unwrap();
    let replay = internal::block_on(completing.1);
    assert!(matches!(replay, Ok(Atomic::Completed(stored)) if stored.bytes() == b"first"));
    drop(vanishing.0);
    assert!(matches!(internal::block_on(vanishing.1), Ok(Atomic::InDoubt(_))));
    assert_eq!(tenant.table("rows").get("row").blocking().unwrap(), None);
    releasing.0.release().blocking().unwrap();
    assert!(matches!(internal::block_on(releasing.1), Ok(Atomic::Committed("added"))));

    let finished = poll_once(&mut call("completed", HOUR).into_future());
    assert!(matches!(finished, Poll::Ready(Ok(Atomic::Completed(_)))));
}

#[test]
fn a_close_waits_for_a_call_that_has_begun_and_refuses_later_ones() {
    let directory = scratch();
    let store = Store::open(&directory).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let (proceed, may_proceed) = std::sync::mpsc::channel::<()>();
    let slow = tenant.claim("key", fingerprint()).atomically(move |_| {
        let _ = may_proceed.recv();
        Ok::<_, onceward::Error>("done")
    });
    let (mut slow, mut close) = (slow.into_future(), store.close().into_future());
    assert!(poll_once(&mut slow).is_pending() && poll_once(&mut close).is_pending());
    let late = internal::block_on(add_row(tenant.claim("late", fingerprint())).into_future());
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Closed);
    drop(proceed);
    assert!(matches!(internal::block_on(slow), Ok(Atomic::Committed("done"))));
    internal::block_on(close).unwrap();
    let reopened = Store::open(&directory).unwrap().tenant("shop").unwrap();
    assert_eq!(result_of(&reopened, "key").unwrap(), b"done");
}

#[test]
fn it_is_counted_as_a_claim_with_the_same_answer_is() {
    let store = in_memory(Store::builder().tenant_quota(Quota::new().keys(2)));
    let tenant = store.tenant("shop").unwrap();
    let call = |key| add_row(tenant.claim(key, fingerprint()));
    drop(claim(&tenant, "abandoned"));
    let answers = [call("abandoned"), call("abandoned").resume(), call("new"), call("new")];
    assert!(answers.into_iter().all(|call| call.blocking().is_ok()));
    assert_eq!(call("one too many").blocking().unwrap_err().kind(), ErrorKind::QuotaExceeded);
    let stats = store.stats().blocking().unwrap();
    assert_eq!(
        (stats.claimed, stats.in_doubt, stats.recovered, stats.replayed, stats.claim_errors),
        (2, 1, 1, 1, 1)
    );
}
