//! Steps, the reconciler, and forgetting.
#![allow(missing_docs)]

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use onceward::internal::block_on;
use onceward::{Claim, ErrorKind, Failure, Outcome, Reconciler, Status, Store, Tenant, Work};

use super::claims::{assert_completed, claim, one_of_each};
use super::records::all_pages;
use super::{LONG, Open, SHORT};
use crate::{claimed, fingerprint, poll_once, recovered};

/// Runs a step that returns its key, or that fails with it.
fn step(claim: &Claim, name: &str, succeeds: bool) -> Result<String, String> {
    let work =
        async |key: String| if succeeds { Ok(key) } else { Err(Failure::nothing_happened(key)) };
    block_on(claim.as_attempt().step(name, work)).map_err(|failure| failure.to_string())
}

pub fn a_step_runs_until_it_has_a_value_and_keeps_its_key(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    let first = claimed(claim(&tenant, "key"));
    let charged = step(&first, "charge", true).unwrap();
    first.save_progress("own").blocking().unwrap();
    let cut_off = step(&first, "ship", false).unwrap_err();
    assert_eq!(step(&first, "ship", false), Err(cut_off.clone()), "it may be tried again");
    let whole = first.downstream_key();
    first.release().blocking().unwrap();

    let record = tenant.get("key").blocking().unwrap().unwrap();
    let steps: Vec<_> = record.steps().into_iter().map(|step| (step.name, step.json)).collect();
    assert_eq!(steps, [("charge".into(), Some(format!("{charged:?}"))), ("ship".into(), None)]);
    let second = recovered(claim(&tenant, "key"));
    assert_eq!((second.progress(), record.progress()), (Some(&b"own"[..]), Some(&b"own"[..])));
    assert_eq!(step(&second, "charge", false), Ok(charged.clone()), "it ran again");
    let shipped = step(&second, "ship", true).unwrap();
    assert!(cut_off.ends_with(&shipped) && record.steps()[1].downstream_key == shipped);
    let of_other_key = step(&claimed(claim(&tenant, "other")), "charge", true).unwrap();
    assert_eq!(BTreeSet::from([whole, charged, shipped, of_other_key]).len(), 4);

    // Bytes that look like stored steps are the caller's own all the same.
    let lookalike = b"\0onceward steps\0\0\0";
    claimed(claim(&tenant, "raw")).save_progress(lookalike).blocking().unwrap();
    assert_eq!(recovered(claim(&tenant, "raw")).progress(), Some(&lookalike[..]));
}

pub fn changed_and_repeated_steps_are_refused(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    let first = claimed(claim(&tenant, "key"));
    step(&first, "charge", true).unwrap();
    assert!(step(&first, "charge", true).unwrap_err().contains("called twice"));
    assert!(step(&first, "", true).unwrap_err().contains("name"));
    step(&first, "ship", false).unwrap_err();
    drop(first);

    let second = recovered(claim(&tenant, "key"));
    assert!(
        step(&second, "ship", true).unwrap_err().contains(r#"step 1 is "ship", but was "charge""#)
    );
    step(&second, "charge", true).unwrap();
    assert!(step(&second, "charge", true).unwrap_err().contains("called twice"));
    assert!(
        step(&second, "send", true).unwrap_err().contains(r#"step 2 is "send", but was "ship""#)
    );
}

pub(super) fn eager(tenant: &Tenant) -> Reconciler {
    tenant.reconciler().backoff(Duration::ZERO, Duration::ZERO).interval(Duration::ZERO)
}

/// Gives it time for a few listings.
pub(super) fn finds_nothing(reconciler: &mut Reconciler) -> bool {
    let mut next = Box::pin(reconciler.next());
    (0..60).all(|_| {
        thread::sleep(Duration::from_millis(5));
        poll_once(&mut next).is_pending()
    })
}

pub(super) fn next_claim(reconciler: &mut Reconciler) -> Claim {
    match reconciler.next_blocking().unwrap() {
        Work::Finish(claim) => claim,
        Work::GivenUp(record) => panic!("{record:?} was given up"),
    }
}

pub fn reconcilers_share_the_keys_and_finish_them(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let others = one_of_each(&tenant);
    drop(claimed(claim(&store.tenant("other").unwrap(), "key")));
    for key in (0..20).map(|key: u8| key.to_string()) {
        drop(claimed(
            tenant.claim(&key, fingerprint()).store_request(format!("pay {key}")).blocking(),
        ));
    }
    let reconciler = || eager(&tenant).only(|record| record.request().is_some());
    let mut limited = reconciler().concurrency(2);
    let held = [(); 2].map(|()| next_claim(&mut limited));
    assert!(finds_nothing(&mut limited));
    let finish = |claim: Claim| {
        assert_eq!(claim.attempt(), 2);
        let request = claim.as_attempt().request().unwrap().to_vec();
        claim.complete(request).blocking().unwrap();
    };
    held.into_iter().for_each(finish);
    let finish_six = |mut reconciler| (0..6).for_each(|_| finish(next_claim(&mut reconciler)));
    thread::scope(|scope| {
        for reconciler in [limited, reconciler(), reconciler()] {
            scope.spawn(move || finish_six(reconciler));
        }
    });
    for key in (0..20).map(|key: u8| key.to_string()) {
        assert_completed(&tenant, &key, format!("pay {key}"));
        assert_eq!(tenant.get(&key).blocking().unwrap().unwrap().request(), None);
    }
    let mut idle = reconciler();
    assert!(finds_nothing(&mut idle));
    drop(others);
    store.close().blocking().unwrap();
    assert_eq!(idle.next_blocking().unwrap_err().kind(), ErrorKind::Closed);
}

pub fn a_reconciler_backs_off_and_gives_up_once(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    drop(claimed(tenant.claim("key", fingerprint()).store_request("pay").blocking()));
    assert!(finds_nothing(&mut eager(&tenant).backoff(LONG, LONG)));
    let mut reconciler = eager(&tenant).backoff(SHORT, LONG).max_attempts(3);
    for pause in [SHORT, 2 * SHORT] {
        let claim = next_claim(&mut reconciler);
        let taken_at = tenant.get("key").blocking().unwrap().unwrap().status_since();
        assert!(taken_at.duration_since(claim.abandoned_at().unwrap()).unwrap() >= pause);
    }
    let before = tenant.get("key").blocking().unwrap().unwrap();
    assert!(
        matches!(reconciler.next_blocking(), Ok(Work::GivenUp(record)) if record.attempt() == 3)
    );
    assert!(finds_nothing(&mut reconciler) && finds_nothing(&mut eager(&tenant).max_attempts(3)));
    let (_, after) = all_pages(|after| tenant.unfinished(LONG, after)).pop_first().unwrap();
    assert_eq!((after.status(), after.expires_at()), (Status::Abandoned, before.expires_at()));
    assert_eq!(recovered(claim(&tenant, "key")).attempt(), 4);
}

pub fn only_a_finished_key_is_forgotten(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    let _held = one_of_each(&tenant);
    let forget = |key| tenant.forget(key).blocking().map_err(|error| error.kind());
    assert_eq!(
        ["completed", "failed", "completed", "absent"].map(forget),
        [true, true, false, false].map(Ok)
    );
    assert_eq!(["open", "abandoned"].map(forget), [Err(ErrorKind::Conflict); 2]);
    assert!(matches!(claim(&tenant, "completed"), Ok(Outcome::Claimed(_))));
    assert!(matches!(claim(&tenant, "abandoned"), Ok(Outcome::Recovered(_))));
}
