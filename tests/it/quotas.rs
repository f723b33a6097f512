use onceward::{ErrorKind, ManualClock, Policy, Quota, Store, internal};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, small_config};

use crate::support::*;

#[test]
fn a_flood_stops_exactly_at_the_quota_and_spares_other_tenants() {
    let store = embedded(Store::builder().tenant_quota(Quota::new().keys(5000)));
    let [flood, quiet] = ["flood", "quiet"].map(|name| store.tenant(name).unwrap());
    fill(&quiet, 0..1000, b"kept");
    let admitted: usize = std::thread::scope(|scope| {
        let admits = |key: &[u8; 3]| match claim(&flood, key) {
            Ok(outcome) => claimed(Ok(outcome)).complete([0; 500]).blocking().is_ok(),
            Err(error) => error.kind() != ErrorKind::QuotaExceeded,
        };
        let keys = |worker| (0..1000u16).map(move |key| [worker, (key >> 8) as u8, key as u8]);
        let workers: Vec<_> = (0..32)
            .map(|worker| scope.spawn(move || keys(worker).filter(admits).count()))
            .collect();
        (1000..1200u64).for_each(|key| complete(&quiet, key.to_be_bytes(), "kept"));
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    assert_eq!(admitted, 5000);
    assert!((0..1200u64).all(|key| result_of(&quiet, key.to_be_bytes()).unwrap() == b"kept"));
    complete(&quiet, "after", "");
}

#[test]
fn each_limit_refuses_and_then_lets_go() {
    let quotas = [
        (Quota::new().keys(2), "2 keys"),
        (Quota::new().bytes(20), "20 bytes"),
        (Quota::new().open_claims(2), "2 open claims"),
    ];
    for (quota, limit) in quotas {
        for (builder, holder) in [
            (Store::builder().tenant_quota(quota), "tenant \"shop\""),
            (Store::builder().store_quota(quota), "the store"),
        ] {
            let clock = ManualClock::new();
            let store = in_memory(builder.ttl(HOUR).clock(clock.clone()));
            let tenant = store.tenant("shop").unwrap();
            let owners = [[1; 10], [2; 10]].map(|key| claimed(claim(&tenant, key)));
            assert_eq!(
                claim(&tenant, "third").unwrap_err().to_string(),
                format!("{holder} is at its quota of {limit}")
            );
            owners.into_iter().for_each(|owner| owner.complete([0; 100]).blocking().unwrap());
            clock.advance(HOUR);
            store.sweep().blocking().unwrap();
            complete(&tenant, "third", "");
        }
    }
}

#[test]
fn a_policy_overrides_the_ttl_and_can_be_taken_back() {
    let clock = ManualClock::new();
    let store = in_memory(Store::builder().ttl(HOUR).clock(clock.clone()));
    let tenant = store.tenant("shop").unwrap();
    store.set_policy("shop", Policy::new().ttl(3 * HOUR)).unwrap();
    complete(&tenant, "long", "");
    store.set_policy("shop", Policy::new()).unwrap();
    complete(&tenant, "short", "");
    clock.advance(2 * HOUR);
    assert!(result_of(&tenant, "long").is_some() && result_of(&tenant, "short").is_none());
    assert_eq!(
        store.set_policy("shop", Policy::new().ttl(std::time::Duration::ZERO)).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn usage_is_the_same_after_a_power_cut() {
    let disk = SimDisk::new(0);
    let open = || {
        internal::open_in(&Store::builder(), &disk, small_config).unwrap().tenant("shop").unwrap()
    };
    let tenant = open();
    (0..100).for_each(|key| complete(&tenant, [key], vec![0; key.into()]));
    let owner = claimed(claim(&tenant, "open"));
    owner.save_progress("half").blocking().unwrap();
    disk.power_cut();
    drop((owner, tenant));
    let usage = open().usage().blocking().unwrap();
    assert_eq!((usage.keys, usage.bytes, usage.open_claims), (101, 100 + 4950 + 8, 0));
}

#[test]
fn a_takeover_counts_as_an_open_claim_but_not_as_a_key() {
    let tenant = in_memory(Store::builder().tenant_quota(Quota::new().keys(2).open_claims(1)))
        .tenant("shop")
        .unwrap();
    ["first", "second"].into_iter().for_each(|key| drop(claimed(claim(&tenant, key))));
    let _owner = onceward_testkit::recovered(claim(&tenant, "first"));
    assert_eq!(claim(&tenant, "second").unwrap_err().kind(), ErrorKind::QuotaExceeded);
}
