//! Erasing one key's values.
#![allow(missing_docs)]

use std::cell::Cell;
use std::time::Duration;

use onceward::{Attempt, ErrorKind, Failure, Fingerprint, Outcome, RunError, Status, Store};

use super::{LONG, Open};
use crate::{claimed, fingerprint};

pub fn an_erased_key_stays_used_until_its_ttl_ends(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let claim = || tenant.claim("key", fingerprint()).ttl(LONG).blocking();
    let read = || tenant.get("key").blocking().unwrap().unwrap();
    assert!(!tenant.erase("key").blocking().unwrap());
    let owner = claimed(claim());
    assert_eq!(tenant.erase("key").blocking().unwrap_err().kind(), ErrorKind::Conflict);
    owner.complete("private").blocking().unwrap();
    let expires_at = read().expires_at().unwrap();

    for _ in 0..2 {
        assert!(tenant.erase("key").blocking().unwrap());
        assert_eq!(claim().unwrap_err().kind(), ErrorKind::Erased);
    }
    assert_eq!((read().status(), read().result()), (Status::Erased, None));
    let moved = expires_at.duration_since(read().expires_at().unwrap());
    assert!(moved.unwrap_or_else(|later| later.duration()) < Duration::from_millis(5));
    let other_request = tenant.claim("key", Fingerprint::of("other")).blocking();
    assert!(matches!(other_request, Ok(Outcome::Mismatch(_))));
    let stats = store.stats().blocking().unwrap();
    assert_eq!((stats.replayed, stats.claim_errors, stats.keys_in_doubt), (2, 0, 0));

    let copy = open(Store::builder());
    copy.import(store.export(None).blocking().unwrap().records).blocking().unwrap();
    let retry = copy.tenant("shop").unwrap().claim("key", fingerprint()).blocking();
    assert_eq!(retry.unwrap_err().kind(), ErrorKind::Erased);
    assert!(tenant.forget("key").blocking().unwrap() && !tenant.erase("key").blocking().unwrap());

    let run = || tenant.run("typed", "order", async |_| Ok(7)).blocking();
    assert!(run().is_ok() && tenant.erase("typed").blocking().unwrap());
    assert!(run().is_err_and(|error| error.is_done()));
}

pub fn a_key_in_doubt_loses_its_values_and_runs_no_step_again(open: Open<'_>) {
    let (tenant, charges) = (open(Store::builder()).tenant("shop").unwrap(), Cell::new(0));
    let handler = async |attempt: Attempt| {
        let charge = async |_| Ok(format!("private {}", charges.replace(charges.get() + 1)));
        attempt.step("charge", charge).await?;
        attempt.step("mail", async |_| Err::<(), Failure>("private address".into())).await
    };
    let run = || tenant.run("key", "private order", handler).store_request();
    let read = || tenant.get("key").blocking().unwrap().unwrap();
    assert!(matches!(run().blocking(), Err(RunError::Unknown(_))));
    let keys = |record: onceward::Record| {
        Vec::from_iter(record.steps().into_iter().map(|it| it.downstream_key))
    };
    let keys_before = keys(read());

    assert!(tenant.erase("key").blocking().unwrap());
    assert_eq!(
        (read().status(), read().request(), read().expires_at()),
        (Status::Abandoned, None, None)
    );
    assert!(read().is_given_up());
    assert!(read().steps().iter().all(|step| step.json.is_none()) && keys(read()) == keys_before);
    assert!(matches!(run().blocking(), Err(RunError::InDoubt(_))));
    assert!(matches!(run().resume().blocking(), Err(RunError::Unknown(_))));
    assert_eq!((charges.get(), read().status()), (1, Status::Abandoned));
}
