//! Moving acknowledged changes from the journal to the archive.
//!
//! The order matters: take a cut, commit, recycle the ring, and only then move each key from the
//! hot table to the index, unless it has changed since.

use std::collections::BTreeMap;

use hashbrown::HashTable;
use onceward_core::{Blob, RecordId, Result, Timestamp, Usage};

use crate::archive::{BlockKey, Encoded, Fault, FreePages, Meta, Packer, Update};
use crate::engine::Core;
use crate::journal::Backlog;
use crate::log::id_in;
use crate::pacing::Pacer;
use crate::plan::{Newest, Plan, Shadow};
use crate::swap::JournalFull;
use crate::sweep::Sweep;
use crate::telemetry;

/// The state of whoever writes the archive. Its lock makes them take turns.
pub(crate) struct Checkpointer {
    pub(crate) meta: Meta,
    pub(crate) shadows: HashTable<Shadow>,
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
        let (now, meta) = (self.now(), &mut checkpointer.meta);
        let pacer = Pacer::new(&self.journal, &backlog, meta.ring.capacity);
        let logs: Vec<_> =
            self.shards.each().filter_map(|mut shard| shard.hot.freeze(backlog.ticket)).collect();
        let plan = Plan::new(&logs, &mut checkpointer.shadows, now, &pacer);
        let mut rows = BTreeMap::new();
        rows.extend(backlog.rows.iter().map(|row| (&row.key, row.value.as_deref())));
        self.archive.storage().set_pace(pacer.pace);
        (meta.cut, meta.time) = (backlog.end, now);
        let (swept, blocks) = self.archive.commit(meta, |update| {
            let swept = self.sweep_blocks(update, sweep, backlog.bytes, now)?;
            self.delete_superseded(update, &plan)?;
            rows.into_iter().try_for_each(|(key, value)| update.set_row(key, value))?;
            Ok((swept, update.add_blocks(plan.records().inspect(|_| pacer.handled(1)), now)?))
        })?;
        self.journal.recycle(meta.checkpoint, backlog.end)?;
        let swept = swept + self.hand_over(&mut checkpointer.shadows, plan, blocks, &pacer);
        for log in logs {
            self.shards.lock(log.changes()[0].hash).hot.thaw(log);
        }
        self.overlay.write().evict_through(backlog.ticket);
        self.refill_reserve(&checkpointer.meta)?;
        telemetry::checkpointed(backlog.writes as usize, swept);
        Ok(swept)
    }

    fn delete_superseded(&self, update: &mut Update<'_>, plan: &Plan<'_>) -> Result<(), Fault> {
        let mut packer = Packer::default();
        for (&key, ids) in &plan.superseded {
            // A sweep may have taken the whole block.
            if !self.catalog.read().contains(key) {
                continue;
            }
            let records = update.take_block(key)?;
            let records = records.map_err(|_| Fault::Check("a block is unreadable".into()))?;
            for record in records.iter().filter(|record| !ids.contains(record.id.as_bytes())) {
                packer.push(&Encoded::new(record, self.shards.hash(record.id.as_bytes())));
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
        shadows: &mut HashTable<Shadow>,
        plan: Plan<'_>,
        blocks: Vec<(BlockKey, usize)>,
        pacer: &Pacer<'_>,
    ) -> u64 {
        let (mut homes, mut kept) = (vec![None; plan.newest.len()], plan.kept.iter());
        for (block, count) in blocks {
            let handle = self.catalog.write().insert(block);
            kept.by_ref().take(count).for_each(|&(_, index)| homes[index] = Some((block, handle)));
        }
        let (mut homes, mut freed) = (homes.into_iter(), 0);
        for of_shard in
            plan.newest.chunk_by(|a, b| self.shards.share_a_shard(a.change.hash, b.change.hash))
        {
            let mut shard = self.shards.lock(of_shard[0].change.hash);
            for (&Newest { change, encoded }, home) in of_shard.iter().zip(&mut homes) {
                let (hash, stays_hot) = (
                    change.hash,
                    home.is_some_and(|(block, _)| block.expires_at == Timestamp::NEVER),
                );
                let evicted = !stays_hot && shard.hot.evict(change);
                match (change.standing, home) {
                    (_, Some((_, handle))) if evicted => shard.index(hash, handle),
                    (Some(standing), Some((block, _))) => {
                        let shadow = Shadow { hash, encoded: Blob::from(encoded), standing, block };
                        shard.hot.retain(change, &shadow.encoded);
                        shadows.insert_unique(hash.for_table(), shadow, |it| it.hash.for_table());
                    }
                    (Some(expired), None) if evicted => {
                        let tenant = RecordId::tenant_prefix_in(id_in(encoded));
                        self.ledger.lock().replace(tenant, expired.usage(), Usage::default());
                        freed += 1;
                    }
                    _ => {}
                }
            }
            drop(shard);
            pacer.handled(of_shard.len());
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
