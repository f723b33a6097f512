use std::sync::Arc;
use std::time::Duration;

use onceward::{Durability, ManualClock, Outcome, Store, internal};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{SimClock, claimed, fingerprint, recovered};

use crate::support::*;

const TICK: Duration = Duration::from_micros(1);

#[test]
fn the_ttl_runs_from_completion_to_the_microsecond() {
    let clock = ManualClock::new();
    let store = in_memory(Store::builder().ttl(HOUR).clock(clock.clone()));
    let tenant = store.tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    clock.advance(1000 * HOUR);
    store.sweep().blocking().unwrap();
    assert!(matches!(claim(&tenant, "key"), Ok(Outcome::InProgress(_))));
    owner.complete("done").blocking().unwrap();

    clock.advance(HOUR - TICK);
    assert_eq!(store.sweep().blocking().unwrap(), 0);
    assert!(result_of(&tenant, "key").is_some());
    clock.advance(TICK);
    assert!(result_of(&tenant, "key").is_none());
}

#[test]
fn an_abandoned_ttl_counts_from_the_reopening() {
    let (disk, clock) = (SimDisk::new(0), ManualClock::new());
    let open = || {
        internal::open_in(
            &Store::builder().clock(clock.clone()).abandoned_ttl(7 * 24 * HOUR),
            &disk,
            onceward_testkit::small_config,
        )
        .unwrap()
    };
    let store = open();
    let owners = ["seen", "unseen"].map(|key| claimed(claim(&store.tenant("shop").unwrap(), key)));
    disk.kill();
    drop((owners, store));
    clock.advance(30 * 24 * HOUR);

    let tenant = open().tenant("shop").unwrap();
    clock.advance(7 * 24 * HOUR - TICK);
    drop(recovered(claim(&tenant, "seen")));
    clock.advance(TICK);
    drop(claimed(claim(&tenant, "unseen")));
}

#[test]
fn the_background_sweep_frees_records_and_lapsed_claims() {
    let clock = ManualClock::new();
    let store = in_memory(Store::builder().ttl(HOUR).abandoned_ttl(HOUR).clock(clock.clone()));
    let tenant = store.tenant("shop").unwrap();
    fill(&tenant, 0..3000, b"result");
    let _hung = claimed(tenant.claim("hung", fingerprint()).lease(HOUR).blocking());
    assert_eq!(store.sweep().blocking().unwrap(), 0);
    clock.advance(2 * HOUR);
    eventually(|| store.stats().blocking().unwrap().usage == onceward::Usage::default());
}

#[test]
fn a_step_of_the_wall_clock_expires_nothing_early_and_stops_nothing() {
    for hours in [48, -48] {
        let clock = Arc::new(SimClock::default());
        let store = internal::open_in(&Store::builder(), &SimDisk::new(0), |config| {
            onceward_testkit::small_config(config);
            config.clock = clock.clone();
        });
        let (store, keys) = (store.unwrap(), ["before", "after"]);
        let tenant = store.tenant("shop").unwrap();
        complete(&tenant, "before", "");
        clock.set_wall_error_hours(hours);
        complete(&tenant, "after", "");

        clock.truth.advance(23 * HOUR);
        assert_eq!(store.sweep().blocking().unwrap(), 0);
        assert!(keys.iter().all(|key| result_of(&tenant, key).is_some()));
        clock.truth.advance(HOUR);
        store.sweep().blocking().unwrap();
        assert!(keys.iter().all(|key| result_of(&tenant, key).is_none()));
        assert_eq!(tenant.usage().blocking().unwrap().keys, 0);
    }
}

#[test]
fn a_clock_that_is_behind_at_opening_does_not_shorten_new_records() {
    let (disk, clock) = (SimDisk::new(0), Arc::new(SimClock::default()));
    let open = |hours| {
        clock.set_wall_error_hours(hours);
        let store = internal::open_in(&Store::builder(), &disk, |config| {
            onceward_testkit::small_config(config);
            config.clock = clock.clone();
        });
        store.unwrap().tenant("shop").unwrap()
    };
    drop(open(0));
    complete(&open(-48), "key", "");
    assert!(result_of(&open(0), "key").is_some());
}

/// Memory is measured in a process of its own, by the `churn` benchmark.
#[test]
fn a_million_keys_churn_through_a_level_disk() {
    const BATCH: u64 = 20_000;
    let clock = ManualClock::new();
    let store = embedded(
        Store::builder().ttl(5 * HOUR).clock(clock.clone()).durability(Durability::Relaxed(HOUR)),
    );
    let tenant = store.tenant("shop").unwrap();
    let mut disk_bytes = Vec::new();
    for batch in 0..50 {
        fill(&tenant, batch * BATCH..(batch + 1) * BATCH, &[7; 64]);
        clock.advance(HOUR);
        store.sweep().blocking().unwrap();
        let stats = store.stats().blocking().unwrap();
        assert_eq!(stats.usage.keys, (batch + 1).min(4) * BATCH);
        disk_bytes.push(stats.disk_bytes);
    }
    let (early, late) = disk_bytes.split_at(20);
    assert!(*late.iter().max().unwrap() <= early.iter().max().unwrap() / 10 * 11, "{disk_bytes:?}");
}

#[test]
fn a_resolved_key_keeps_a_long_ttl_of_its_own() {
    let clock = ManualClock::new();
    let store = in_memory(Store::builder().clock(clock.clone()));
    let tenant = store.tenant("shop").unwrap();
    drop(claimed(tenant.claim("key", fingerprint()).ttl(1000 * HOUR).blocking()));
    let read = || tenant.get("key").blocking().unwrap().unwrap();
    store.resolve(&read(), onceward::Resolution::Complete(b"done".into())).blocking().unwrap();
    assert_eq!(read().expires_at(), Some(clock.now() + 1000 * HOUR));
}

#[test]
fn expiry_gives_the_disk_back_beside_long_lived_neighbours() {
    let clock = ManualClock::new();
    let store = embedded(Store::builder().ttl(HOUR).clock(clock.clone()));
    store.set_policy("long", onceward::Policy::new().ttl(1000 * HOUR)).unwrap();
    let [short, long] = ["short", "long"].map(|name| store.tenant(name).unwrap());
    let disk_bytes = || store.sweep().blocking().and(store.stats().blocking()).unwrap().disk_bytes;
    let empty = disk_bytes();
    for round in 0..20 {
        fill(&short, round * 1000..(round + 1) * 1000, &[7; 1000]);
        fill(&long, round * 10..(round + 1) * 10, &[7; 1000]);
    }
    assert!(disk_bytes() > empty + 20_000_000);
    clock.advance(HOUR);
    assert!(disk_bytes() < empty + 2_000_000);
}
