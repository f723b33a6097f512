//! What `Durability::ClaimsSynced` syncs before it answers, and what it leaves for later.

use std::iter::repeat;

use onceward::{Durability, Error, Resolution, Status, Store, Tenant, internal};
use onceward_engine::Threads;
use onceward_testkit::damage::finish;
use onceward_testkit::disk::{AfterCut, SimDisk};
use onceward_testkit::{claimed, fingerprint, recovered, small_config};

use crate::support::*;

fn open(disk: &SimDisk, threads: Threads) -> Store {
    let builder = Store::builder().durability(Durability::ClaimsSynced);
    let adjust = |config: &mut onceward_engine::Config| {
        small_config(config);
        config.threads = threads;
    };
    internal::open_in(&builder, disk, adjust).unwrap()
}

/// The status of "key" after `calls`, and a power cut that drops all that was not synced.
fn after_a_power_cut(calls: impl FnOnce(&Store, &Tenant)) -> Status {
    let disk = SimDisk::new(0);
    let store = open(&disk, Threads::Manual);
    calls(&store, &store.tenant("shop").unwrap());
    disk.power_cut_with(repeat(AfterCut::Dropped));
    drop(store);
    let tenant = open(&disk, Threads::Own).tenant("shop").unwrap();
    tenant.get("key").blocking().unwrap().expect("a claimed key is never new").status()
}

#[test]
fn a_lost_success_leaves_its_key_in_doubt() {
    let plain = after_a_power_cut(|store, tenant| {
        let claim = claimed(finish(store, tenant.claim("key", fingerprint())));
        finish(store, claim.complete("receipt")).unwrap();
    });
    let typed = after_a_power_cut(|store, tenant| {
        finish(store, tenant.run("key", &1, async |_| Ok(2))).unwrap();
    });
    assert_eq!([plain, typed], [Status::Abandoned; 2]);
}

#[test]
fn a_success_is_synced_with_the_next_claim() {
    let status = after_a_power_cut(|store, tenant| {
        finish(store, tenant.run("key", &1, async |_| Ok(2))).unwrap();
        drop(claimed(finish(store, tenant.claim("next", fingerprint()))));
    });
    assert_eq!(status, Status::Completed);
}

#[test]
fn a_success_is_synced_without_another_claim() {
    let disk = SimDisk::new(0);
    let store = open(&disk, Threads::Own);
    let (tenant, syncs) =
        (store.tenant("shop").unwrap(), || store.stats().blocking().unwrap().syncs);
    let (claim, before) = (claimed(claim(&tenant, "key")), syncs());
    claim.complete("receipt").blocking().unwrap();
    eventually(|| syncs() > before);
    assert!(!store.stats().blocking().unwrap().synced);
    disk.power_cut_with(repeat(AfterCut::Dropped));
    drop((store, tenant));
    let tenant = open(&disk, Threads::Own).tenant("shop").unwrap();
    assert_eq!(result_of(&tenant, "key").unwrap(), b"receipt");
}

#[test]
fn an_answer_that_a_later_attempt_could_overturn_is_synced() {
    type Calls = fn(&Store, &Tenant);
    let always_synced: [(&str, Calls); 7] = [
        ("a stored request", |store, tenant| {
            finish(store, tenant.run("key", &1, async |_| Ok(2)).store_request()).unwrap();
        }),
        ("a caller that resumes", |store, tenant| {
            finish(store, tenant.run("key", &1, async |_| Ok(2)).resume()).unwrap();
        }),
        ("a second attempt", |store, tenant| {
            drop(finish(store, tenant.claim("key", fingerprint())));
            let claim = recovered(finish(store, tenant.claim("key", fingerprint())));
            finish(store, claim.complete("")).unwrap();
        }),
        ("a failure", |store, tenant| {
            let claim = claimed(finish(store, tenant.claim("key", fingerprint())));
            finish(store, claim.fail("declined")).unwrap();
        }),
        ("complete_with", |store, tenant| {
            let claim = claimed(finish(store, tenant.claim("key", fingerprint())));
            finish(store, claim.complete_with(|tx| tx.put("rows", "a", "").map(|()| ""))).unwrap();
        }),
        ("atomically", |store, tenant| {
            let call = tenant.claim("key", fingerprint()).atomically(|_| Ok::<_, Error>(""));
            finish(store, call).unwrap();
        }),
        ("an operator's result", |store, tenant| {
            drop(finish(store, tenant.claim("key", fingerprint())));
            let record = finish(store, tenant.get("key")).unwrap().unwrap();
            finish(store, store.resolve(&record, Resolution::Complete(vec![]))).unwrap();
        }),
    ];
    for (what, calls) in always_synced {
        assert!(matches!(after_a_power_cut(calls), Status::Completed | Status::Failed), "{what}");
    }
}
