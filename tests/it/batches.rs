//! Batches and the atomic call on an embedded store, beyond the conformance suite.

use onceward::{Atomic, ErrorKind, ManualClock, Outcome, Quota, Store, internal};
use onceward_testkit::{claimed, fingerprint, poll_once};

use crate::support::*;

#[test]
fn a_batch_and_an_atomic_call_each_take_one_group_of_the_journal() {
    let store = embedded(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    // An idle journal adds an empty group now and then, so the least of a few tries counts.
    let groups_of = |call: &dyn Fn(u8)| {
        let groups = || store.stats().blocking().unwrap().groups;
        (0..5)
            .map(|round| (groups(), call(round), groups()))
            .map(|(before, (), after)| after - before)
            .min()
    };
    let claim_and_complete = |round| {
        let items = (0..200).map(|key| ([round, key], fingerprint()));
        let claims =
            tenant.claim_many(items).blocking().unwrap().into_iter().map(|it| (claimed(it), ""));
        tenant.complete_many(claims).blocking().unwrap();
    };
    let commit = |round| {
        let call = tenant
            .claim([round], fingerprint())
            .atomically(|tx| tx.put("rows", [round], "").map(|()| ""));
        assert!(matches!(call.blocking(), Ok(Atomic::Committed(_))));
    };
    assert_eq!((groups_of(&claim_and_complete), groups_of(&commit)), (Some(2), Some(1)));
}

#[test]
fn a_quota_stops_a_batch_at_its_item_and_a_dropped_batch_frees_its_keys() {
    let tenant =
        embedded(Store::builder().tenant_quota(Quota::new().keys(3))).tenant("shop").unwrap();
    let batch = || tenant.claim_many((0..5u8).map(|key| ([key], fingerprint())));
    // A call that is answered at its first poll has nothing left to cancel.
    if let std::task::Poll::Ready(outcomes) = poll_once(&mut batch().into_future()) {
        outcomes
            .unwrap()
            .into_iter()
            .take(3)
            .for_each(|it| claimed(it).release().blocking().unwrap());
    }
    let kinds = batch().blocking().unwrap().into_iter().map(|outcome| match outcome {
        Ok(outcome) => Ok(matches!(outcome, Outcome::Claimed(_))),
        Err(error) => Err(error.kind()),
    });
    let refused = Err(ErrorKind::QuotaExceeded);
    assert_eq!(Vec::from_iter(kinds), [Ok(true), Ok(true), Ok(true), refused, refused]);
}

#[test]
fn a_batch_larger_than_the_journal_is_stored() {
    let tenant = embedded(Store::builder()).tenant("shop").unwrap();
    let outcomes =
        tenant.claim_many((0..40u8).map(|key| ([key], fingerprint()))).blocking().unwrap();
    let results = (0..).zip(outcomes).map(|(key, outcome)| (claimed(outcome), vec![key; 1 << 20]));
    assert!(tenant.complete_many(results).blocking().unwrap().iter().all(Result::is_ok));
    assert!((0..40).all(|key| result_of(&tenant, [key]) == Some(vec![key; 1 << 20])));
}

#[test]
fn a_stored_request_and_steps_survive_reopening_and_an_export() {
    let directory = scratch();
    let [old, new, file] = ["old", "new", "export"].map(|name| directory.path().join(name));
    let call = |store: &Store, fails: bool| {
        let handler = async |attempt: onceward::Attempt| {
            let key = attempt.step("charge", async |key| Ok((key, attempt.number()))).await?;
            if fails { Err(key.0.into()) } else { Ok(key) }
        };
        store
            .tenant("shop")
            .unwrap()
            .run("key", "book", handler)
            .store_request()
            .resume()
            .blocking()
    };
    let failure = call(&Store::open(&old).unwrap(), true).unwrap_err().to_string();
    tool([&"export", &old, &file, &"--json"]).json();
    tool([&"import", &new, &file, &"--json"]).json();
    for store in [old, new].map(|path| Store::open(path).unwrap()) {
        let record = store.tenant("shop").unwrap().get("key").blocking().unwrap().unwrap();
        assert_eq!(record.request(), Some(&br#""book""#[..]));
        let (key, attempt) = call(&store, false).unwrap().value;
        assert!(failure.ends_with(&key) && attempt == 1);
    }
}

pub fn check_the_largest_batch(store: &Store) {
    let tenant = store.tenant("shop").unwrap();
    let claim =
        |count: u16| tenant.claim_many((0..count).map(|key| (key.to_be_bytes(), fingerprint())));
    assert_eq!(claim(20_001).blocking().unwrap_err().kind(), ErrorKind::TooLarge);
    let claims = claim(20_000).blocking().unwrap().into_iter().map(|it| (claimed(it), "done"));
    tenant.complete_many(claims).blocking().unwrap().into_iter().for_each(Result::unwrap);
    let replays = claim(20_000).blocking().unwrap();
    assert!(replays.iter().all(|it| matches!(it, Ok(Outcome::Completed(_)))));
}

#[test]
fn the_largest_batch_fits() {
    check_the_largest_batch(&embedded(Store::builder()));
}

#[test]
fn a_batch_that_is_dropped_while_it_waits_frees_the_keys_that_it_holds() {
    let tenant = in_memory(Store::builder()).tenant("shop").unwrap();
    let _busy = claimed(claim(&tenant, "busy"));
    let batch = tenant.claim_many(["after", "busy", "new"].map(|key| (key, fingerprint())));
    let mut waiting = batch.wait(HOUR).into_future();
    assert!(poll_once(&mut waiting).is_pending());
    // It holds only the keys that sort before the one that it waits for.
    let is_held = |key| tenant.get(key).blocking().unwrap().is_some();
    assert_eq!(["after", "new"].map(is_held), [true, false]);
    drop(waiting);
    drop(claimed(claim(&tenant, "after")));
}

#[test]
fn a_batch_that_waits_hands_out_each_key_once_and_still_holds_it() {
    let clock = ManualClock::new();
    let tenant = in_memory(Store::builder().clock(clock.clone())).tenant("shop").unwrap();
    let busy = claimed(claim(&tenant, "busy"));
    let batch = tenant.claim_many(["after", "busy", "after"].map(|key| (key, fingerprint())));
    let mut waiting = batch.lease(HOUR).wait(2 * HOUR).into_future();
    assert!(poll_once(&mut waiting).is_pending());
    clock.advance(2 * HOUR);
    busy.complete("").blocking().unwrap();
    let mut outcomes = internal::block_on(waiting).unwrap();
    assert!(matches!(outcomes[1..], [Ok(Outcome::Completed(_)), Ok(Outcome::InProgress(_))]));
    claimed(outcomes.remove(0)).complete("").blocking().unwrap();
}

#[test]
fn a_batch_that_waits_asks_for_each_key_only_a_few_times() {
    const KEYS: u32 = 2000;
    let store = in_memory(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let items = |step| (0..KEYS).step_by(step).map(|key| (key.to_be_bytes(), fingerprint()));
    let owners = tenant.claim_many(items(2)).blocking().unwrap();
    let mut waiting = tenant.claim_many(items(1)).wait(HOUR).into_future();
    for owner in owners {
        assert!(poll_once(&mut waiting).is_pending());
        claimed(owner).complete("").blocking().unwrap();
    }
    let outcomes = internal::block_on(waiting).unwrap();
    assert!(
        outcomes
            .chunks(2)
            .all(|it| matches!(it, [Ok(Outcome::Completed(_)), Ok(Outcome::Claimed(_))]))
    );
    let stats = store.stats().blocking().unwrap();
    assert!(stats.writes <= 4 * u64::from(KEYS), "{stats:?}");
    assert_eq!((stats.claimed, stats.replayed, stats.in_progress), (2000, 1000, 0));
}

#[test]
fn claims_of_a_batch_that_a_close_refuses_are_counted() {
    let store = in_memory(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let _open = claimed(claim(&tenant, "open"));
    let mut closing = store.close().into_future();
    assert!(poll_once(&mut closing).is_pending());
    let outcomes = tenant.claim_many(["a", "b", "a"].map(|key| (key, fingerprint()))).blocking();
    assert!(
        outcomes.unwrap().iter().all(|it| it.as_ref().unwrap_err().kind() == ErrorKind::Closed)
    );
    assert_eq!(store.stats().blocking().unwrap().claim_errors, 3);
}

#[test]
fn a_batch_that_waits_spends_one_attempt_on_a_key_in_doubt() {
    let tenant = in_memory(Store::builder()).tenant("shop").unwrap();
    drop(claim(&tenant, "c"));
    let owners = ["a", "b"].map(|key| claimed(claim(&tenant, key)));
    let batch = tenant.claim_many(["a", "b", "c"].map(|key| (key, fingerprint())));
    let mut waiting = batch.wait(HOUR).into_future();
    for owner in owners {
        assert!(poll_once(&mut waiting).is_pending());
        owner.complete("").blocking().unwrap();
    }
    let last = internal::block_on(waiting).unwrap().remove(2);
    assert_eq!(onceward_testkit::recovered(last).attempt(), 2);
}
