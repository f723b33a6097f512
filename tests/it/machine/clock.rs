//! A machine that starts two days behind, until NTP corrects it.

use std::sync::Arc;
use std::time::Duration;

use onceward::{Outcome, Store, Tenant, internal};
use onceward_engine::Config;
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{SimClock, claimed, fingerprint, recovered, small_config};

use crate::support::*;

const TICK: Duration = Duration::from_micros(1);
const DAY: Duration = HOUR.saturating_mul(24);

struct Machine {
    disk: SimDisk,
    clock: Arc<SimClock>,
}

impl Machine {
    fn two_days_behind() -> Self {
        let machine = Self { disk: SimDisk::new(0), clock: Arc::default() };
        machine.clock.set_wall_error_hours(-48);
        machine
    }

    fn correct_the_clock(&self) {
        self.clock.set_wall_error_hours(0);
    }

    fn configure(&self, config: &mut Config) {
        small_config(config);
        config.clock = self.clock.clone();
    }

    fn open(&self) -> (Store, Tenant) {
        let store = internal::open_in(&Store::builder(), &self.disk, |it| self.configure(it));
        let store = store.unwrap();
        (store.clone(), store.tenant("shop").unwrap())
    }

    #[track_caller]
    fn assert_kept_for(&self, left: Duration, (store, tenant): &(Store, Tenant), keys: &[&str]) {
        self.clock.truth.advance(left - TICK);
        store.sweep().blocking().unwrap();
        for key in keys {
            assert!(result_of(tenant, key).is_some(), "{key:?} was forgotten early");
        }
        self.clock.truth.advance(TICK);
        for key in keys {
            assert!(result_of(tenant, key).is_none(), "{key:?} outlived its TTL");
        }
    }
}

#[test]
fn keys_from_before_and_after_a_correction_last_their_ttl_through_a_power_cut() {
    let machine = Machine::two_days_behind();
    let (store, tenant) = machine.open();
    complete(&tenant, "before", "");
    machine.correct_the_clock();
    complete(&tenant, "after", "");
    machine.disk.power_cut();
    drop((store, tenant));

    for _restart in 0..2 {
        machine.clock.truth.advance(HOUR);
        drop(machine.open());
    }
    machine.assert_kept_for(22 * HOUR, &machine.open(), &["before", "after"]);
}

#[test]
fn a_store_that_writes_nothing_after_a_correction_remembers_it_when_it_closes() {
    let machine = Machine::two_days_behind();
    let (store, tenant) = machine.open();
    complete(&tenant, "key", "");
    machine.correct_the_clock();
    store.close().blocking().unwrap();
    machine.assert_kept_for(DAY, &machine.open(), &["key"]);
}

#[test]
fn an_idle_store_remembers_a_correction_unasked() {
    let machine = Machine::two_days_behind();
    let (store, tenant) = machine.open();
    complete(&tenant, "key", "");
    let writes = || store.stats().blocking().unwrap().writes;
    let before = writes();
    machine.correct_the_clock();
    eventually(|| writes() > before);
    machine.disk.power_cut();
    drop((store, tenant));
    machine.assert_kept_for(DAY, &machine.open(), &["key"]);
}

#[test]
fn a_backup_and_a_compaction_keep_the_correction() {
    let machine = Machine::two_days_behind();
    let (store, tenant) = machine.open();
    complete(&tenant, "key", "");
    machine.correct_the_clock();
    let copy = Machine { disk: SimDisk::new(1), clock: machine.clock.clone() };
    let silent: onceward_engine::Progress = Arc::new(|_, _| {});
    let backup = internal::engine(&store).unwrap().backup(copy.disk.clone(), silent.clone());
    internal::block_on(backup).unwrap();

    let mut config = Config::default();
    copy.configure(&mut config);
    assert_eq!(onceward_engine::compact(&copy.disk, config, &silent).unwrap().records, 1);
    copy.assert_kept_for(DAY, &copy.open(), &["key"]);
}

#[test]
fn an_export_from_the_running_store_has_the_corrected_times() {
    let machine = Machine::two_days_behind();
    let (source, tenant) = machine.open();
    machine.correct_the_clock();
    complete(&tenant, "key", "");

    let other = Machine { disk: SimDisk::new(1), clock: machine.clock.clone() };
    let destination = other.open();
    destination.0.import(source.export(None).blocking().unwrap().records).blocking().unwrap();
    other.assert_kept_for(DAY, &destination, &["key"]);
}

#[test]
fn a_later_start_behind_does_not_undo_the_correction() {
    let machine = Machine::two_days_behind();
    let (store, tenant) = machine.open();
    machine.correct_the_clock();
    complete(&tenant, "first", "");
    store.close().blocking().unwrap();

    machine.clock.set_wall_error_hours(-24);
    complete(&machine.open().1, "second", "");
    machine.correct_the_clock();
    machine.assert_kept_for(DAY, &machine.open(), &["first", "second"]);
}

#[test]
fn after_a_correction_and_a_restart_times_and_leases_follow_the_calendar() {
    let machine = Machine::two_days_behind();
    let (store, tenant) = machine.open();
    machine.correct_the_clock();
    complete(&tenant, "old", "");
    store.close().blocking().unwrap();

    let (store, tenant) = &machine.open();
    let (stats, now) = (store.stats().blocking().unwrap(), machine.clock.truth.now());
    assert_eq!((stats.clock_lag, stats.usage.bytes), (Duration::ZERO, "old".len() as u64));
    assert!(internal::engine(store).unwrap().rows(None).unwrap().is_empty());
    complete(tenant, "new", "");
    let atomic = tenant.claim("atomic", fingerprint()).atomically(|_| Ok::<_, onceward::Error>(""));
    atomic.blocking().unwrap();
    let tables = claimed(claim(tenant, "tables")).complete_with(|_| Ok::<_, onceward::Error>(""));
    tables.blocking().unwrap();

    let listed = store.export(None).blocking().unwrap().records;
    assert_eq!(listed.len(), 4);
    for record in &listed {
        assert_eq!((record.created_at(), record.expires_at()), (now, Some(now + DAY)));
        assert!(tenant.forget(record.key()).blocking().unwrap());
    }
    assert_eq!(store.import(listed).blocking().unwrap().inserted, 4);

    let _owner = claimed(tenant.claim("leased", fingerprint()).lease(HOUR).blocking());
    machine.clock.truth.advance(HOUR - TICK);
    assert!(matches!(claim(tenant, "leased"), Ok(Outcome::InProgress(_))));
    machine.clock.truth.advance(TICK);
    assert_eq!(recovered(claim(tenant, "leased")).abandoned_at(), Some(now + HOUR));
    let keys = ["old", "new", "atomic", "tables"];
    machine.assert_kept_for(23 * HOUR, &(store.clone(), tenant.clone()), &keys);
}
