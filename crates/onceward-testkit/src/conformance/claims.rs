//! The life of a claim.
#![allow(missing_docs)]

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use onceward::{Builder, Claim, ErrorKind, Fingerprint, Outcome, Result, Status, Store, Tenant};

use super::{LONG, Open, SHORT, outlast_short};
use crate::{claimed, fingerprint, poll_once, recovered};

fn tenant(open: Open<'_>, builder: Builder) -> Tenant {
    open(builder).tenant("shop").unwrap()
}

pub(super) fn claim(tenant: &Tenant, key: impl AsRef<[u8]>) -> Result<Outcome> {
    tenant.claim(key, fingerprint()).blocking()
}

#[track_caller]
pub(super) fn assert_completed(tenant: &Tenant, key: impl AsRef<[u8]>, result: impl AsRef<[u8]>) {
    let outcome = claim(tenant, key);
    assert!(
        matches!(&outcome, Ok(Outcome::Completed(stored)) if stored.bytes() == result.as_ref()),
        "{outcome:?}"
    );
}

/// Leaves the keys "open", "abandoned", "completed" and "failed" in those states.
pub(super) fn one_of_each(tenant: &Tenant) -> Claim {
    let abandoned = claimed(claim(tenant, "abandoned"));
    abandoned.save_progress("half").blocking().unwrap();
    abandoned.release().blocking().unwrap();
    claimed(claim(tenant, "completed")).complete("yes").blocking().unwrap();
    claimed(claim(tenant, "failed")).fail("no").blocking().unwrap();
    claimed(claim(tenant, "open"))
}

pub fn results_replay(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    let _open = one_of_each(&tenant);
    assert_completed(&tenant, "completed", "yes");
    assert!(
        matches!(claim(&tenant, "failed"), Ok(Outcome::Failed(stored)) if stored.bytes() == b"no")
    );
    assert!(
        matches!(claim(&tenant, "open"), Ok(Outcome::InProgress(busy)) if !busy.retry_after().is_zero())
    );
    let large: Vec<u8> = (0..1 << 20).map(|index: u32| (index % 251) as u8).collect();
    for (key, result) in [("empty", &[][..]), ("large", &large)] {
        claimed(claim(&tenant, key)).complete(result).blocking().unwrap();
        assert_completed(&tenant, key, result);
    }
    claimed(claim(&tenant, "released")).release().blocking().unwrap();
    assert!(tenant.get("released").blocking().unwrap().is_none());
    assert_eq!(claimed(claim(&tenant, "released")).attempt(), 1);
}

pub fn a_mismatch_is_reported_in_every_state(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    let _open = one_of_each(&tenant);
    for key in ["open", "abandoned", "completed", "failed"] {
        let outcome = tenant.claim(key, Fingerprint::of("another")).wait(LONG).blocking();
        assert!(matches!(outcome, Ok(Outcome::Mismatch(_))), "{key}: {outcome:?}");
    }
    assert_eq!(recovered(claim(&tenant, "abandoned")).attempt(), 2);
}

pub fn racing_threads_get_one_owner(open: Open<'_>) {
    let (tenant, start) = (tenant(open, Store::builder()), Barrier::new(64));
    // The first round races for a new key, and the others for an abandoned one.
    for attempt in 1..=4 {
        let outcomes: Vec<Outcome> = thread::scope(|scope| {
            let race = || {
                start.wait();
                claim(&tenant, "key").unwrap()
            };
            let racers: Vec<_> = (0..64).map(|_| scope.spawn(race)).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });
        let owners: Vec<_> =
            outcomes.iter().filter(|outcome| !matches!(outcome, Outcome::InProgress(_))).collect();
        assert!(
            matches!(owners[..], [Outcome::Claimed(claim) | Outcome::Recovered(claim)] if claim.attempt() == attempt),
            "{owners:?}"
        );
    }
}

pub fn a_release_after_a_crash_stays_recovered(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    let first = claimed(claim(&tenant, "key"));
    let downstream_key = first.downstream_key();
    assert_eq!(first.abandoned_at(), None);
    drop(first);
    recovered(claim(&tenant, "key")).release().blocking().unwrap();
    let third = recovered(claim(&tenant, "key"));
    assert_eq!((third.attempt(), third.downstream_key()), (3, downstream_key));
    assert!(third.abandoned_at().is_some());
}

pub fn progress_survives_a_release(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    let first = claimed(claim(&tenant, "key"));
    first.save_progress("one").blocking().unwrap();
    first.save_progress("two").blocking().unwrap();
    first.renew().blocking().unwrap();
    first.release().blocking().unwrap();
    assert_eq!(recovered(claim(&tenant, "key")).progress(), Some(&b"two"[..]));
    assert_eq!(recovered(claim(&tenant, "key")).progress(), Some(&b"two"[..]));
}

pub fn an_owner_past_its_lease_is_refused(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    let writes: [fn(Claim) -> Result<()>; 5] = [
        |claim| claim.complete("late").blocking(),
        |claim| claim.fail("late").blocking(),
        |claim| claim.release().blocking(),
        |claim| claim.renew().blocking(),
        |claim| claim.save_progress("late").blocking(),
    ];
    let lease = |key: u8| claimed(tenant.claim([key], fingerprint()).lease(SHORT).blocking());
    let (taken_over, left_alone): (Vec<_>, Vec<_>) =
        (0..5).map(|key| (lease(key), lease(key + 5))).unzip();
    outlast_short();
    for (((key, write), old), alone) in (0..).zip(writes).zip(taken_over).zip(left_alone) {
        let successor = recovered(claim(&tenant, [key]));
        assert_eq!(write(old).unwrap_err().kind(), ErrorKind::ClaimLost);
        let record = tenant.get([key]).blocking().unwrap().unwrap();
        assert_eq!(
            (record.status(), record.attempt(), record.progress()),
            (Status::InProgress, 2, None)
        );
        successor.complete("second").blocking().unwrap();
        assert_completed(&tenant, [key], "second");

        assert_eq!(write(alone).unwrap_err().kind(), ErrorKind::ClaimLost);
        assert_eq!(recovered(claim(&tenant, [key + 5])).progress(), None);
    }
}

pub fn renewals_keep_a_lease(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    let owner =
        claimed(tenant.claim("key", fingerprint()).lease(Duration::from_secs(3)).blocking());
    for _ in 0..12 {
        thread::sleep(SHORT);
        owner.renew().blocking().unwrap();
    }
    assert!(matches!(claim(&tenant, "key"), Ok(Outcome::InProgress(_))));
    owner.complete("done").blocking().unwrap();
}

pub fn an_open_claim_outlives_the_ttl(open: Open<'_>) {
    let store = open(Store::builder().ttl(SHORT).abandoned_ttl(SHORT));
    let tenant = store.tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    outlast_short();
    store.sweep().blocking().unwrap();
    assert!(matches!(claim(&tenant, "key"), Ok(Outcome::InProgress(_))));
    owner.complete("done").blocking().unwrap();
}

pub fn each_state_expires_unswept(open: Open<'_>) {
    let tenant =
        tenant(open, Store::builder().ttl(SHORT).abandoned_ttl(SHORT).background_sweep(false));
    let first = claimed(claim(&tenant, "dropped"));
    let downstream_key = first.downstream_key();
    drop((first, one_of_each(&tenant)));
    claimed(tenant.claim("kept", fingerprint()).ttl(LONG).blocking())
        .complete("kept")
        .blocking()
        .unwrap();
    outlast_short();
    for key in ["open", "abandoned", "completed", "failed"] {
        assert!(tenant.get(key).blocking().unwrap().is_none(), "{key}");
        let again = claimed(tenant.claim(key, Fingerprint::of("another")).blocking());
        assert_eq!((again.attempt(), again.progress()), (1, None));
    }
    assert_ne!(claimed(claim(&tenant, "dropped")).downstream_key(), downstream_key);
    assert_completed(&tenant, "kept", "kept");
}

pub fn a_waiter_hears_of_each_ending(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    let after = |key: &str, end: fn(Claim)| {
        let owner = claimed(claim(&tenant, key));
        thread::scope(|scope| {
            let waiter =
                scope.spawn(|| tenant.claim(key, fingerprint()).wait(Duration::MAX).blocking());
            thread::sleep(Duration::from_millis(50));
            end(owner);
            waiter.join().unwrap()
        })
    };
    assert!(matches!(
        after("completed", |claim| claim.complete("").blocking().unwrap()),
        Ok(Outcome::Completed(_))
    ));
    assert!(matches!(
        after("released", |claim| claim.release().blocking().unwrap()),
        Ok(Outcome::Claimed(_))
    ));
    assert!(matches!(after("dropped", drop), Ok(Outcome::Recovered(_))));

    let _hung = claimed(tenant.claim("hung", fingerprint()).lease(SHORT).blocking());
    let _successor = recovered(tenant.claim("hung", fingerprint()).wait(LONG).blocking());
    assert!(matches!(
        tenant.claim("hung", fingerprint()).wait(SHORT).blocking(),
        Ok(Outcome::InProgress(_))
    ));
}

pub fn a_dropped_claim_future_frees_the_key(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    for polls in 0..4 {
        for abandoned_before in [false, true] {
            let key = format!("{polls} {abandoned_before}");
            if abandoned_before {
                drop(claimed(claim(&tenant, &key)));
            }
            let mut future = tenant.claim(&key, fingerprint()).into_future();
            let answered = (0..polls).any(|poll| {
                thread::sleep(Duration::from_millis(20 * poll));
                poll_once(&mut future).is_ready()
            });
            drop(future);
            let next = claim(&tenant, &key);
            drop(if answered || abandoned_before { recovered(next) } else { claimed(next) });
        }
    }
}

pub fn a_dropped_completion_still_lands(open: Open<'_>) {
    let tenant = tenant(open, Store::builder());
    for key in 0..50 {
        let _ = poll_once(&mut claimed(claim(&tenant, [key])).complete("done").into_future());
        assert_completed(&tenant, [key], "done");
    }
}

pub fn bad_input_changes_nothing(open: Open<'_>) {
    let store = open(Store::builder());
    assert_eq!(store.tenant("").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(store.tenant("t".repeat(256)).unwrap_err().kind(), ErrorKind::TooLarge);
    let tenant = store.tenant("t".repeat(255)).unwrap();
    assert_eq!(claim(&tenant, "").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        claim(&tenant, [7; 1025]).unwrap_err().to_string(),
        "the key is 1025 bytes; the limit is 1024"
    );
    for duration in [Duration::ZERO, Duration::MAX, Duration::from_secs(101 * 366 * 86_400)] {
        let claim = || tenant.claim("key", fingerprint());
        for error in [
            claim().ttl(duration).blocking().unwrap_err(),
            claim().lease(duration).blocking().unwrap_err(),
        ] {
            assert_eq!(
                (error.kind(), error.may_have_committed()),
                (ErrorKind::InvalidInput, false)
            );
        }
    }
    assert!(store.export(None).blocking().unwrap().records.is_empty());
    let century = Duration::from_secs(100 * 365 * 86_400);
    claimed(tenant.claim([7; 1024], fingerprint()).ttl(century).lease(century).blocking())
        .complete("ok")
        .blocking()
        .unwrap();
    assert_completed(&tenant, [7; 1024], "ok");
}

pub fn an_oversized_result_is_never_silent(open: Open<'_>) {
    let tenant = tenant(open, Store::builder().max_result_bytes(10));
    let owner = claimed(claim(&tenant, "key"));
    assert_eq!(owner.save_progress([0; 11]).blocking().unwrap_err().kind(), ErrorKind::TooLarge);
    assert!(matches!(claim(&tenant, "key"), Ok(Outcome::InProgress(_))));
    assert_eq!(owner.complete([0; 11]).blocking().unwrap_err().kind(), ErrorKind::TooLarge);
    recovered(claim(&tenant, "key")).complete([0; 10]).blocking().unwrap();
}
