//! Nothing but its owner, an operator or a result's TTL makes a key finished or new.
#![allow(missing_docs)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use onceward::{Attempt, Builder, Failure, Resolution, RunError, Store, Tenant};
use serde::Serialize;

use super::Open;
use super::claims::claim;
use super::recovery::{eager, finds_nothing, next_claim};
use crate::{claimed, fingerprint, recovered};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Serialize)]
struct Charge {
    cents: u32,
}

#[derive(Serialize)]
struct Refund {
    cents: u32,
}

fn shop(open: Open<'_>, builder: Builder) -> Tenant {
    open(builder).tenant("shop").unwrap()
}

pub fn a_key_in_doubt_never_expires(open: Open<'_>) {
    let tenant = shop(open, Store::builder());
    let expiry = || tenant.get("key").blocking().unwrap().unwrap().expires_at();
    drop(claimed(claim(&tenant, "key")));
    assert_eq!(expiry(), None);
    recovered(claim(&tenant, "key")).release().blocking().unwrap();
    assert_eq!(expiry(), None);
}

pub fn whoever_finishes_a_key_keeps_its_claims_ttl(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let read = |key| tenant.get(key).blocking().unwrap().unwrap();
    let keys = ["retried", "resolved", "reconciled"];
    for key in keys {
        drop(claimed(tenant.claim(key, fingerprint()).ttl(72 * HOUR).store_request("").blocking()));
    }
    recovered(claim(&tenant, "retried")).complete("").blocking().unwrap();
    store.resolve(&read("resolved"), Resolution::Fail(Vec::new())).blocking().unwrap();
    next_claim(&mut eager(&tenant)).complete("").blocking().unwrap();
    for record in keys.map(read) {
        let ttl = record.expires_at().unwrap().duration_since(record.status_since()).unwrap();
        assert_eq!(ttl, 72 * HOUR, "{record:?}");
    }
}

/// The downstream keys of the work and of its step.
async fn keys(attempt: Attempt) -> Result<[String; 2], Failure> {
    Ok([attempt.downstream_key(), attempt.step("charge", async |key| Ok(key)).await?])
}

pub fn downstream_keys_are_the_same_in_a_store_that_has_lost_the_key(open: Open<'_>) {
    fn sent(tenant: Tenant, key: &str, request: impl Serialize) -> [String; 2] {
        tenant.run(key, &request, keys).blocking().unwrap().value
    }
    let (new, charge) = (|| shop(open, Store::builder()), |cents| Charge { cents });
    let first = sent(new(), "key", charge(10));
    assert_eq!(sent(new(), "key", charge(10)), first);

    let short_lived = || sent(shop(open, Store::builder().ttl(HOUR)), "key", charge(10));
    let all = [
        first,
        sent(new(), "other", charge(10)),
        sent(new(), "key", charge(11)),
        sent(new(), "key", Refund { cents: 10 }),
        sent(open(Store::builder()).tenant("other").unwrap(), "key", charge(10)),
        short_lived(),
        short_lived(),
    ];
    assert_eq!(BTreeSet::from_iter(all.as_flattened()).len(), 2 * all.len());
}

pub fn only_a_forgotten_key_gets_other_downstream_keys(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let released = claimed(claim(&tenant, "key"));
    let derived = released.downstream_key();
    released.release().blocking().unwrap();
    assert_eq!(claimed(claim(&tenant, "key")).downstream_key(), derived);
    let in_doubt = tenant.get("key").blocking().unwrap().unwrap();
    store.resolve(&in_doubt, Resolution::Forget).blocking().unwrap();
    let finished = claimed(claim(&tenant, "key"));
    assert_eq!(finished.downstream_key(), derived);
    finished.complete("").blocking().unwrap();

    assert!(tenant.forget("key").blocking().unwrap());
    assert!(tenant.get("key").blocking().unwrap().is_none());
    for _ in 0..2 {
        let again = claimed(claim(&tenant, "key"));
        assert_eq!((again.attempt(), again.abandoned_at()), (1, None));
        assert_ne!(again.downstream_key(), derived);
        again.release().blocking().unwrap();
    }
}

pub fn a_request_of_another_type_is_neither_replayed_nor_a_mismatch(open: Open<'_>) {
    let tenant = shop(open, Store::builder());
    let (charge, refund) = (Charge { cents: 10 }, Refund { cents: 10 });
    let done = async |_| Ok(());
    let assert_refused = |error: RunError<()>| {
        let text = error.to_string();
        assert!(["Charge", "Refund", "`operation`"].iter().all(|it| text.contains(it)), "{text}");
        assert!(!matches!(error, RunError::Mismatch(_)) && !error.is_done());
    };
    tenant.run("one", &charge, done).blocking().unwrap();
    assert_refused(tenant.run("one", &refund, done).blocking().unwrap_err());
    assert!(tenant.run("one", &charge, done).blocking().unwrap().replayed);
    let batch = tenant.run_many([("one", &refund)], async |_| vec![Ok(())]).blocking();
    assert_refused(batch.unwrap().remove(0).unwrap_err());

    tenant
        .run("in a tuple", &(1, [&charge]), async |_| Err::<(), _>("down".into()))
        .blocking()
        .unwrap_err();
    assert_refused(
        tenant.run("in a tuple", &(1, [&refund]), done).resume().blocking().unwrap_err(),
    );

    tenant.run("named", &charge, done).operation("pay").blocking().unwrap();
    assert!(tenant.run("named", &refund, done).operation("pay").blocking().unwrap().replayed);
}

pub fn a_reconciler_takes_only_keys_with_a_stored_request(open: Open<'_>) {
    let tenant = shop(open, Store::builder());
    drop(claimed(claim(&tenant, "another handler's")));
    assert!(finds_nothing(&mut eager(&tenant)));
    drop(claimed(tenant.claim("asked for", fingerprint()).store_request("pay").blocking()));
    assert_eq!(next_claim(&mut eager(&tenant)).as_attempt().key(), b"asked for");
}

pub fn work_whose_value_cannot_be_stored_runs_once(open: Open<'_>) {
    let (tenant, runs) = (shop(open, Store::builder()), Cell::new(0));
    let count = || runs.set(runs.get() + 1);
    let large = || {
        count();
        "x".repeat(2 << 20)
    };
    let in_steps = async |attempt: Attempt| {
        let (nan, long) = (async |_| Ok((count(), f64::NAN)), async |_| Ok(large()));
        match attempt.key() {
            b"NaN" => drop(attempt.step("work", nan).await?),
            _ => drop(attempt.step("work", long).await?),
        }
        Err::<(), _>("cut off".into())
    };
    for _ in 0..3 {
        assert!(tenant.run("value", &(), async |_| Ok(large())).resume().blocking().is_err());
        let refuse = async |_| Err::<(), _>(Failure::refuse(large()));
        assert!(tenant.run("refusal", &(), refuse).resume().blocking().unwrap_err().is_done());
        let batch = tenant.run_many([("batch", ())], async |_| vec![Ok(large())]);
        assert!(batch.resume().blocking().unwrap()[0].is_err());
        for key in ["NaN", "long"] {
            assert!(tenant.run(key, &(), in_steps).resume().blocking().is_err());
        }
        assert_eq!(runs.get(), 5);
    }
}
