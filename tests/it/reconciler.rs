//! A reconciler beside cancellation, quotas, damage and handlers that hang. The conformance suite has its everyday cases.

use std::task::Poll;
use std::time::Duration;

use onceward::{ErrorKind, ManualClock, Policy, Quota, Status, Store, Tenant, Work};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, fingerprint, poll_once};

use crate::support::*;

fn abandon(tenant: &Tenant, key: &str) {
    drop(tenant.claim(key, fingerprint()).store_request("pay").blocking());
}

#[tokio::test]
async fn a_call_that_is_dropped_at_any_await_loses_no_report() {
    for polls in 1..=4 {
        let tenant = embedded(Store::builder()).tenant("shop").unwrap();
        abandon(&tenant, "key");
        let mut reconciler = tenant.reconciler().max_attempts(1);
        let mut call = Box::pin(reconciler.next());
        let early = (0..polls).find_map(|_| {
            std::thread::sleep(Duration::from_millis(50));
            if let Poll::Ready(work) = poll_once(&mut call) { Some(work) } else { None }
        });
        drop(call);
        let later = tokio::time::timeout(Duration::from_secs(60), reconciler.next());
        let found = match early {
            Some(found) => found,
            None => later.await.expect("the report was lost"),
        };
        assert!(matches!(found, Ok(Work::GivenUp(_))));
    }
}

#[test]
fn a_tenant_at_its_quota_keeps_no_other_tenants_key_waiting() {
    let store = in_memory(Store::builder());
    for name in ["full", "other"] {
        abandon(&store.tenant(name).unwrap(), "key");
    }
    store.set_policy("full", Policy::new().quota(Quota::new().open_claims(1))).unwrap();
    let _held = claimed(claim(&store.tenant("full").unwrap(), "held"));
    let mut reconciler = store.reconciler().backoff(Duration::ZERO, HOUR).interval(Duration::ZERO);
    let found: Vec<_> = (0..2).filter_map(|_| reconciler.next_blocking().ok()).collect();
    assert!(matches!(&found[..], [Work::Finish(claim)] if claim.as_attempt().tenant() == "other"));
}

#[tokio::test]
async fn an_attempt_that_outlives_its_claim_does_not_count_against_the_concurrency() {
    let tenant = in_memory(Store::builder()).tenant("shop").unwrap();
    ["first", "second"].into_iter().for_each(|key| abandon(&tenant, key));
    let mut reconciler = tenant.reconciler().backoff(Duration::ZERO, HOUR).concurrency(1);
    let mut attempts = Vec::new();
    for _ in 0..2 {
        let work = tokio::time::timeout(Duration::from_secs(60), reconciler.next()).await;
        let Ok(Ok(Work::Finish(claim))) = work else { panic!("{work:?}") };
        attempts.push(claim.as_attempt().clone());
        claim.complete("done").await.unwrap();
    }
    assert_ne!(attempts[0].key(), attempts[1].key());
}

fn eager(tenant: &Tenant) -> onceward::Reconciler {
    tenant.reconciler().backoff(Duration::ZERO, Duration::ZERO).interval(Duration::ZERO)
}

#[test]
fn calls_that_are_dropped_after_one_poll_find_each_key_and_spend_no_attempt() {
    let tenant = embedded(Store::builder()).tenant("shop").unwrap();
    (0..100).for_each(|key: u8| abandon(&tenant, &key.to_string()));
    let (mut reconciler, mut finished) = (eager(&tenant).max_attempts(2), 0);
    eventually(|| {
        if let Poll::Ready(work) = poll_once(&mut Box::pin(reconciler.next())) {
            let Ok(Work::Finish(claim)) = work else { panic!("{work:?}") };
            assert_eq!(claim.attempt(), 2);
            claim.complete("").blocking().unwrap();
            finished += 1;
        }
        finished == 100
    });
}

#[test]
fn a_close_does_not_wait_for_a_key_that_a_cancelled_call_has_taken() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    abandon(&tenant, "key");
    store.sweep().blocking().unwrap();
    let (mut reconciler, stall) = (eager(&tenant), crate::disk_faults::stall_syncs(&disk));
    eventually(|| {
        assert!(poll_once(&mut Box::pin(reconciler.next())).is_pending());
        tenant.usage().blocking().unwrap().open_claims == 1
    });
    drop(stall);
    store.close().blocking().unwrap();
    assert_eq!(reconciler.next_blocking().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_clients_retries_do_not_use_up_its_attempts_and_a_key_that_is_given_up_stays_listed() {
    let directory = scratch();
    let store = Store::open(&directory).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let mut reconciler = eager(&tenant).max_attempts(3);
    for _ in 0..2 {
        (0..10).for_each(|_| abandon(&tenant, "key"));
        assert!(store.given_up(None).blocking().unwrap().records.is_empty());
        assert!(matches!(reconciler.next_blocking(), Ok(Work::Finish(_))));
    }
    assert!(matches!(reconciler.next_blocking(), Ok(Work::GivenUp(_))));
    eventually(|| {
        assert!(poll_once(&mut Box::pin(reconciler.next())).is_pending());
        store.stats().blocking().unwrap().keys_given_up == 1
    });
    abandon(&tenant, "other");
    store.close().blocking().unwrap();

    let stats = tool([&"stats", &directory.path(), &"--json"]).json().remove(0);
    assert_eq!((&stats["keys_in_doubt"], &stats["keys_given_up"]), (&2.into(), &1.into()));
    let listed = tool([&"list", &directory.path(), &"--given-up", &"--json"]).json();
    assert!(matches!(&listed[..], [line] if line["key"] == "key"));
    let given_up = Store::open(&directory).unwrap().given_up(None).blocking().unwrap().records;
    assert!(
        matches!(&given_up[..], [it] if it.key() == b"key" && it.status() == Status::Abandoned)
    );

    let resolve =
        |how: &str| tool([&"resolve", &directory.path(), &"--given-up", &how, &"-y", &"--json"]);
    resolve("--forget").assert_failed(2, "--retry");
    assert_eq!(resolve("--retry").json()[0]["resolved_keys"], 1);
    let tenant = Store::open(&directory).unwrap().tenant("shop").unwrap();
    let mut reconciler = eager(&tenant).max_attempts(3).only(|it| it.key() == b"key");
    let found = [(); 3].map(|()| matches!(reconciler.next_blocking().unwrap(), Work::Finish(_)));
    assert_eq!(found, [true, true, false]);
}

#[tokio::test]
async fn handlers_that_hang_give_up_their_places_when_their_leases_end() {
    let clock = ManualClock::new();
    let tenant = in_memory(Store::builder().clock(clock.clone())).tenant("shop").unwrap();
    (0..9).for_each(|key: u8| abandon(&tenant, &key.to_string()));
    let (mut reconciler, mut hanging) = (eager(&tenant).lease(HOUR), Vec::new());
    for _ in 0..8 {
        hanging.push(reconciler.next().await.unwrap());
    }
    assert!(tokio::time::timeout(Duration::from_millis(600), reconciler.next()).await.is_err());
    clock.advance(HOUR);
    let next = tokio::time::timeout(Duration::from_secs(60), reconciler.next()).await;
    assert!(matches!(next, Ok(Ok(Work::Finish(_)))), "{next:?}");
}

#[test]
fn the_end_of_a_claim_wakes_it_at_once() {
    let tenant = in_memory(Store::builder()).tenant("shop").unwrap();
    ["first", "second"].into_iter().for_each(|key| abandon(&tenant, key));
    let mut reconciler = eager(&tenant).concurrency(1);
    let first = reconciler.next_blocking().unwrap();
    let mut next = Box::pin(reconciler.next());
    let wakes = Wakes::of_pending(&mut next);
    drop(first);
    assert!(wakes.count() > 0);
}

#[test]
fn a_damaged_record_is_reported_and_holds_up_no_other() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    (0..5).for_each(|key: u8| abandon(&tenant, &key.to_string()));
    store.sweep().blocking().unwrap();
    let file = disk.names().into_iter().find(|name| name.starts_with("results-")).unwrap();
    disk.flip(&file, 20, 1);
    let mut reconciler = eager(&tenant);
    let found = [(); 5].map(|()| reconciler.next_blocking());
    assert!(
        matches!(&found, [Ok(_), Ok(_), Ok(_), Ok(_), Err(it)] if it.kind() == ErrorKind::Damaged),
        "{found:?}"
    );
    assert_eq!(store.export(None).blocking().unwrap_err().kind(), ErrorKind::Damaged);
}
