//! Large batches, a frozen disk, slow closures and few descriptors.

use std::sync::{Arc, Barrier};

use onceward::{Error, ErrorKind, Outcome, Store, Tenant, internal};
use onceward_testkit::disk::{Operation, SimDisk};
use onceward_testkit::{claimed, fingerprint, poll_once};
use parking_lot::RwLock;

use super::confined;
use crate::support::*;

/// Syncs wait while the lock is held for writing.
fn with_gate() -> (Store, Arc<RwLock<()>>) {
    let (disk, gate) = (SimDisk::new(0), Arc::<RwLock<()>>::default());
    let (store, passed) = (internal::open_in(&Store::builder(), &disk, |_| {}), gate.clone());
    disk.set_hook(move |operation, _| {
        drop((operation == Operation::Sync).then(|| passed.read()));
        None
    });
    (store.unwrap(), gate)
}

fn claim_many(tenant: &Tenant, keys: u32) -> onceward::ClaimManyOp {
    tenant.claim_many((0..keys).map(|key| (key.to_be_bytes(), fingerprint())))
}

#[test]
fn replays_from_the_disk_go_on_while_another_tenants_results_wait() {
    for is_batch in [true, false] {
        let (store, gate) = with_gate();
        let [busy, other] = ["busy", "other"].map(|name| store.tenant(name).unwrap());
        fill(&other, 0..100, b"stored");
        store.sweep().blocking().unwrap();
        let claims = claim_many(&busy, 160).blocking().unwrap().into_iter().map(claimed);
        let (frozen, result) = (gate.write(), vec![7; 1 << 20]);
        let mut calls = match is_batch {
            true => vec![Box::pin(async {
                busy.complete_many(claims.map(|claim| (claim, &result)))
                    .await?
                    .into_iter()
                    .collect()
            }) as std::pin::Pin<Box<dyn Future<Output = _>>>],
            false => claims.map(|claim| claim.complete(&result).into_future() as _).collect(),
        };
        assert!(calls.iter_mut().all(|call| poll_once(call).is_pending()));
        for key in 0..100u64 {
            let replay =
                internal::block_on(other.claim(key.to_be_bytes(), fingerprint()).into_future());
            assert!(matches!(replay, Ok(Outcome::Completed(_))), "{replay:?}");
        }
        drop(frozen);
        calls.into_iter().try_for_each(internal::block_on::<onceward::Result<()>>).unwrap();
    }
}

#[test]
fn batches_of_large_requests_wait_for_room_and_refuse_no_item() {
    let store = embedded(Store::builder());
    let batch = |name| {
        let keys = (0..6000u32).map(|key| (key.to_be_bytes(), "x".repeat(10 << 10)));
        let tenant = store.tenant(name).unwrap();
        Box::pin(async move {
            tenant
                .run_many(keys, async |batch| batch.iter().map(|_| Ok(())).collect())
                .store_requests()
                .await
        })
    };
    for batch in together(["a", "b", "c", "d"].into_iter().map(batch)) {
        assert_eq!(batch.unwrap().iter().filter(|it| it.is_ok()).count(), 6000);
    }
}

#[test]
fn atomic_calls_that_give_up_on_a_frozen_disk_hold_no_memory_and_health_says_why() {
    let (store, gate) = with_gate();
    let (tenant, held) = (store.tenant("shop").unwrap(), Arc::new(vec![7; 100_000]));
    let call = |key: u32| {
        let value = held.clone();
        let write =
            move |tx: &mut onceward::Transaction<'_>| tx.put("rows", "row", &*value).map(|()| "");
        let mut call =
            tenant.claim(key.to_be_bytes(), fingerprint()).atomically(write).into_future();
        assert!(poll_once(&mut call).is_pending());
        call
    };
    let frozen = gate.write();
    // These are more than the journal holds.
    let waiting: Vec<_> = (0..200).map(call).collect();
    eventually(|| Arc::strong_count(&held) < 100);
    let before = Arc::strong_count(&held);
    (200..5000).for_each(|key| drop(call(key)));
    assert!(Arc::strong_count(&held) <= before);
    eventually(|| store.health().blocking().is_err_and(|it| it.kind() == ErrorKind::Unavailable));

    drop(frozen);
    assert!(waiting.into_iter().all(|call| internal::block_on(call).is_ok()));
    eventually(|| store.health().blocking().is_ok());
}

#[test]
fn retries_that_give_up_on_a_frozen_disk_are_refused_at_a_bound() {
    let (store, gate) = with_gate();
    let tenant = store.tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    let frozen = gate.write();
    let mut completion = owner.complete("done").into_future();
    assert!(poll_once(&mut completion).is_pending());
    eventually(|| store.health().blocking().is_err());
    let retry = || poll_once(&mut tenant.claim("key", fingerprint()).into_future());
    let taken = (0..40_000).take_while(|_| retry().is_pending()).count();
    let refusal = retry().map(|answer| answer.err().map(|error| error.kind()));
    drop(frozen);
    assert!((16_000..17_000).contains(&taken), "{taken}");
    assert_eq!(refusal, Some(ErrorKind::Unavailable).into());
    internal::block_on(completion).unwrap();
    assert!(matches!(claim(&tenant, "key"), Ok(Outcome::Completed(_))));
}

#[test]
fn recovery_points_that_wait_for_a_frozen_disk_are_refused_at_a_bound() {
    let (store, gate) = with_gate();
    let (owner, point) = (claimed(claim(&store.tenant("shop").unwrap(), "key")), vec![7; 1 << 20]);
    let frozen = gate.write();
    let save = |_| poll_once(&mut owner.save_progress(&point).into_future());
    let taken = (0..200).map(save).take_while(|saved| saved.is_pending()).count();
    drop(frozen);
    assert!((100..150).contains(&taken), "{taken}");
    owner.complete("done").blocking().unwrap();
}

#[test]
fn slow_closures_hold_up_no_other_tenant() {
    let (store, release) = (embedded(Store::builder()), Arc::new(Barrier::new(41)));
    // Each closure ends only once all forty run at the same time.
    let slow = |number: u32| {
        let (tenant, release) = (store.tenant(number.to_string()).unwrap(), release.clone());
        let wait = move |_: &mut onceward::Transaction<'_>| {
            Ok::<_, Error>([release.wait().is_leader().into()])
        };
        let mut call = tenant.claim("key", fingerprint()).atomically(wait).into_future();
        assert!(poll_once(&mut call).is_pending());
        call
    };
    let calls: Vec<_> = (0..40).map(slow).collect();
    let releaser = std::thread::spawn(move || release.wait());
    eventually(|| releaser.is_finished());
    assert!(calls.into_iter().all(|call| internal::block_on(call).is_ok()));
}

#[test]
fn a_store_with_more_files_than_descriptors_replays_and_opens() {
    let [files, before, after] = confined(scratch().path(), "few-descriptors")[..] else {
        panic!()
    };
    assert!(files > 87, "{files}");
    assert_eq!((before, after), (100, 100));
}
