//! Crashing, reopening, and checking what is left.

use std::time::Duration;

use onceward::{Quota, Result, Store, internal};
use onceward_engine::{Config, Durability, Task, Threads};

use super::calls::{RESULT_BYTES_MAX, STORE_TTL, count};
use super::history::History;
use super::{Sim, TENANTS};
use crate::damage::finish;
use crate::model::{ABANDONED_TTL, View};
use crate::{claimed, fingerprint, small_config};

type Found = (Option<View>, u64);

impl Sim {
    pub(super) fn crash(&mut self) {
        if self.dice.one_in(2) {
            self.plan_fault(12);
            let task = self.dice.pick(&[Task::Flush, Task::Checkpoint, Task::Sweep, Task::Clean]);
            self.background(task);
            self.collect_answers();
        }
        let stats = self.store().stats().blocking().unwrap_or_default();
        self.report.checkpoints += stats.checkpoints;
        // A synced group takes at least a sector.
        if self.shape.durability == Durability::Synced {
            self.report.laps += stats.groups / self.shape.ring_sectors;
        }
        if self.dice.one_in(8) {
            self.settle_calls();
            let now = self.clock.truth.now();
            for holder in std::mem::take(&mut self.holders) {
                holder.vanish(&mut self.keys, now);
            }
            self.neighbours_claims.clear();
            self.background(Task::Deferred);
            self.store = None;
        } else {
            self.disk.kill();
            self.calls.clear();
            self.holders.clear();
            self.neighbours_claims.clear();
            self.background_of_the_dead();
        }
        self.has_refused_owner = false;
        self.clock.truth.advance(Duration::from_secs(self.dice.pick(&[0, 0, 1, 40])));
        self.reopen(true);
    }

    /// Queued jobs hold the engine, so they must run out for it to be freed.
    fn background_of_the_dead(&mut self) {
        if let Some(store) = self.store.take() {
            internal::engine(&store)
                .and_then(|engine| engine.run(Task::Deferred))
                .expect("jobs report to their callers");
        }
    }

    fn end_process(&mut self) {
        if self.dice.one_in(4) {
            self.disk.kill();
            self.report.kills += 1;
            return;
        }
        self.disk.power_cut();
        self.report.power_cuts += 1;
        match self.shape.durability {
            Durability::Synced => {}
            Durability::ClaimsSynced => self.keys.iter_mut().for_each(History::forget_success),
            Durability::Relaxed(_) => self.keys.iter_mut().for_each(History::forget_unsynced),
        }
    }

    /// Opens until it works, and checks every key.
    pub(super) fn reopen(&mut self, after_crash: bool) {
        if after_crash {
            self.end_process();
        }
        let found = loop {
            if self.dice.one_in(3) {
                self.plan_fault(if after_crash { 90 } else { 200 });
            }
            self.faults_at_open = self.disk.faults();
            match self.open().and_then(|()| self.read_everything()) {
                Ok(found) => break found,
                Err(error) => {
                    self.expect_fault(&error);
                    self.report.failed_openings += 1;
                    self.disk.kill();
                    self.store = None;
                    self.end_process();
                }
            }
        };
        let now = self.clock.truth.now();
        for (key, found) in found.into_iter().enumerate() {
            let has_lost_success =
                self.keys[key].recover(&key.to_string(), found, (now, self.shape.disk_fills));
            self.report.successes_lost += u64::from(has_lost_success);
        }
    }

    fn open(&mut self) -> Result<()> {
        let quota = self.shape.quota.map_or(Quota::new(), |keys| Quota::new().keys(keys));
        let builder = Store::builder()
            .ttl(STORE_TTL)
            .abandoned_ttl(ABANDONED_TTL)
            .max_result_bytes(RESULT_BYTES_MAX);
        self.serial += 1;
        self.boot_wall_clock();
        let builder = builder.tenant_quota(quota);
        self.store = Some(internal::open_in(&builder, &self.disk, |it| self.configure(it))?);
        self.settle_wall_clock();
        Ok(())
    }

    pub(super) fn configure(&self, config: &mut Config) {
        small_config(config);
        config.journal_bytes = self.shape.ring_sectors * 4096;
        // This little pays only for the store's own commits, so a write whose cost is counted too low shows.
        if self.shape.disk_fills {
            config.reserve_bytes = 256 << 10;
        }
        config.threads = Threads::Manual;
        config.clock = self.clock.clone();
        config.seed = Some(self.serial);
        if self.shape.colliding_hashes {
            config.hash_mask = 0b1111;
        }
        config.durability = self.shape.durability;
    }

    fn read_everything(&self) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        for key in 0..self.keys.len() {
            let (tenant, name) = (self.tenant(key), Self::key_name(key));
            let view = tenant.get(&name).blocking()?.map(|record| self.leads.view(record));
            found.push((view, count(tenant.table("commits").get(name).blocking()?)));
        }
        for first in 0..TENANTS.len() {
            let (tenant, own) =
                (self.tenant(first), || found.iter().skip(first).step_by(TENANTS.len()));
            let total = count(tenant.table("commits").get("total").blocking()?);
            assert_eq!(
                total,
                own().map(|(_, commits)| commits).sum::<u64>(),
                "a transaction was torn"
            );
            let usage = tenant.usage().blocking()?;
            assert!(usage.open_claims == 0 || self.shape.disk_fills);
            assert!(
                usage.keys >= own().filter(|(view, _)| view.is_some()).count() as u64,
                "usage is too low"
            );
        }
        Ok(found)
    }

    /// With everything expired and swept, only the tables' rows may be left on the books. Then the
    /// store must take a claim again.
    pub(super) fn finish(&mut self) {
        self.crash();
        // An opening survives a halt in its last write if that looks like a full disk.
        while self.disk.is_halted() {
            self.crash();
        }
        self.faults = super::Faults::None;
        self.disk.cancel_plan();
        self.disk.set_free_bytes(None);
        self.clock.truth.advance(2 * ABANDONED_TTL);
        assert!(self.background(Task::Sweep), "the last sweep failed");
        let mut verify = internal::engine(self.store())
            .expect("embedded")
            .verify(std::sync::Arc::new(|_, _| {}));
        self.background(Task::Deferred);
        let verified = crate::poll_once(&mut verify);
        assert!(
            matches!(verified, std::task::Poll::Ready(Ok(found)) if found.records == 0),
            "{verified:?}"
        );
        let stats = self.store().stats().blocking().expect("no faults are left");
        assert_eq!((stats.keys_in_doubt, stats.pending_erasures), (0, 0));
        assert!(
            !self.disk.names().iter().any(|name| name.starts_with("results-")),
            "a file outlived its records"
        );
        for first in 0..TENANTS.len() {
            let tenant = self.tenant(first);
            let rows = tenant
                .table("commits")
                .range(.., usize::MAX)
                .blocking()
                .expect("no faults are left");
            let row_bytes: usize =
                rows.iter().map(|(key, value)| 1 + "commits".len() + key.len() + value.len()).sum();
            let usage = tenant.usage().blocking().expect("no faults are left");
            assert_eq!((usage.keys, usage.bytes, usage.open_claims), (0, row_bytes as u64, 0));
        }
        self.store().health().blocking().expect("no faults are left");
        let claim = claimed(finish(self.store(), self.tenant(0).claim("last", fingerprint())));
        finish(self.store(), claim.complete("stored")).expect("no faults are left");
    }
}
