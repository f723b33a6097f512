//! Moving acknowledged changes from the journal to the archive.
//!
//! The order matters: take a cut, commit, recycle the ring, and only then move each key from the
//! hot table to the index, unless it has changed since.

use onceward_core::{Result, Timestamp, Usage};

use crate::archive::{BlockKey, Fault, FreePages, Meta, Packer, Update};
use crate::engine::Core;
use crate::journal::Backlog;
use crate::pacing::Pacer;
use crate::plan::{Plan, Shadowed};
use crate::swap::JournalFull;
use crate::sweep::Sweep;
use crate::telemetry;

/// The state of whoever writes the archive. Its lock makes them take turns.
pub(crate) struct Checkpointer {
    pub(crate) meta: Meta,
    pub(crate) shadowed: Shadowed,
}

impl Core {
    /// Archives all that was appended before the call.
    pub(crate) fn checkpoint_all(&self) -> Result<()> {
        self.journal.drain()?;
        let mut checkpointer = self.checkpointer.lock();
        if self.journal.has_backlog() {
            self.checkpoint(&mut checkpointer, Sweep::Skip)?;
        }
        self.journal.check()
    }

    pub(crate) fn make_room(&self, JournalFull(bytes): JournalFull) -> Result<()> {
        self.journal.drain()?;
        let mut checkpointer = self.checkpointer.lock();
        if !self.journal.has_room(bytes) {
            self.checkpoint(&mut checkpointer, self.background_sweep())?;
        }
        Ok(())
    }

    /// Commits the journal's backlog, and counts the expired records freed on the way.
    pub(crate) fn checkpoint(&self, checkpointer: &mut Checkpointer, sweep: Sweep) -> Result<u64> {
        self.journal.check()?;
        self.archive_backlog(checkpointer, self.journal.take_backlog(), sweep)
            .map_err(|error| self.journal.stop(error))
    }

    pub(crate) fn archive_backlog(
        &self,
        checkpointer: &mut Checkpointer,
        backlog: Backlog,
        sweep: Sweep,
    ) -> Result<u64> {
        let (now, writes, meta) = (self.now(), backlog.changes.len(), &mut checkpointer.meta);
        let pacer = Pacer::new(&self.journal, &backlog, meta.ring.capacity);
        let plan = Plan::new(backlog.changes, &mut checkpointer.shadowed, now, &pacer);
        self.archive.storage().set_pace(pacer.pace);
        (meta.cut, meta.time) = (backlog.end, now);
        let (swept, blocks) = self.archive.commit(meta, |update| {
            let swept = self.sweep_blocks(update, sweep, backlog.bytes, now)?;
            self.delete_superseded(update, &plan)?;
            plan.rows.iter().try_for_each(|(key, value)| update.set_row(key, value.as_deref()))?;
            let records = plan
                .kept
                .iter()
                .inspect(|_| pacer.step())
                .filter_map(|(_, change)| Some((change.entry.record()?, change.hash)));
            Ok((swept, update.add_blocks(records, now)?))
        })?;
        self.journal.recycle(meta.checkpoint, backlog.end)?;
        let swept = swept + self.hand_over(checkpointer, plan, blocks, &pacer);
        self.overlay.write().evict_through(backlog.ticket);
        self.refill_reserve(&checkpointer.meta)?;
        telemetry::checkpointed(writes, swept);
        Ok(swept)
    }

    fn delete_superseded(&self, update: &mut Update<'_>, plan: &Plan) -> Result<(), Fault> {
        let mut packer = Packer::default();
        for (&key, ids) in &plan.superseded {
            // A sweep may have taken the whole block.
            if !self.catalog.read().contains(key) {
                continue;
            }
            let records = update.take_block(key)?;
            let records = records.map_err(|_| Fault::Check("a block is unreadable".into()))?;
            for record in records.iter().filter(|record| !ids.contains(&record.id)) {
                packer.push(record, self.shards.hash(record.id.as_bytes()));
            }
            if packer.is_empty() {
                self.catalog.write().remove(key);
            } else {
                update.put_block(key, &mut packer)?;
            }
        }
        Ok(())
    }

    /// `blocks` says how many of the kept changes each took. Returns how many expired records it freed.
    fn hand_over(
        &self,
        checkpointer: &mut Checkpointer,
        plan: Plan,
        blocks: Vec<(BlockKey, usize)>,
        pacer: &Pacer<'_>,
    ) -> u64 {
        let mut archived = plan.kept.iter();
        for (key, count) in blocks {
            let handle = self.catalog.write().insert(key);
            for (_, change) in archived.by_ref().take(count) {
                pacer.step();
                let mut shard = self.shards.lock(change.hash);
                if key.expires_at != Timestamp::NEVER && shard.evict(change) {
                    shard.index(change.hash, handle);
                } else {
                    let entry = (change.clone(), key);
                    checkpointer.shadowed.insert_unique(
                        change.hash.for_table(),
                        entry,
                        |(change, _)| change.hash.for_table(),
                    );
                }
            }
        }
        self.litter.leave(plan.kept.into_iter().map(|(_, change)| change), plan.outdated);
        let mut freed = 0;
        for change in plan.dropped {
            let mut shard = self.shards.lock(change.hash);
            if let (true, Some(record)) = (shard.evict(&change), change.entry.record()) {
                self.ledger.lock().replace(
                    record.id.tenant_prefix(),
                    record.usage(),
                    Usage::default(),
                );
                freed += 1;
            }
        }
        freed
    }

    pub(crate) fn refill_reserve(&self, meta: &Meta) -> Result<()> {
        let storage = self.archive.storage();
        let allocated = storage.allocated()?;
        storage.reserve.refill(FreePages {
            reusable_bytes: meta.peak_stored_bytes.min(allocated).saturating_sub(meta.stored_bytes),
            hole_bytes: storage.size()?.saturating_sub(allocated),
        })
    }

    /// Fails unless the disk is sure to hold a new claim and all that came before it.
    pub(crate) fn check_space(&self) -> Result<()> {
        self.archive.storage().reserve.admit(|| self.journal.stats().checkpoint_lag_bytes)
    }
}
