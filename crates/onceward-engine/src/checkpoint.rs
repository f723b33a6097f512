//! Moving acknowledged changes from the journal to the archive.
//!
//! The order matters: take a cut, commit, recycle the ring, and only then move each key from the
//! hot table to the index, unless it has changed since.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use hashbrown::HashTable;
use onceward_core::{Record, RecordId, Result, Timestamp, Usage};

use crate::archive::{BlockKey, Fault, Meta, Packer, Update};
use crate::change::Change;
use crate::engine::Core;
use crate::journal::Backlog;
use crate::swap::JournalFull;
use crate::sweep::Sweep;
use crate::telemetry;

/// The state of whoever writes the archive. Its lock makes them take turns.
pub(crate) struct Checkpointer {
    pub(crate) meta: Meta,
    /// Archived records whose key is still hot: open claims, and records that changed while their
    /// checkpoint ran. The index does not know them, so the key's next checkpoint looks here.
    pub(crate) shadowed: HashTable<(Arc<Change>, BlockKey)>,
}

/// What a checkpoint did with the newest change of each key.
#[derive(Default)]
struct Placed<'a> {
    archived: Vec<&'a Arc<Change>>,
    /// Each new block, and how many of `archived` it took.
    blocks: Vec<(BlockKey, usize)>,
    /// Removals, and records that expired before they were archived.
    dropped: Vec<&'a Arc<Change>>,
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
        self.archive_backlog(checkpointer, &self.journal.take_backlog(), sweep)
            .map_err(|error| self.journal.stop(error))
    }

    pub(crate) fn archive_backlog(
        &self,
        checkpointer: &mut Checkpointer,
        backlog: &Backlog,
        sweep: Sweep,
    ) -> Result<u64> {
        let now = self.now();
        let newest = newest_per_key(&backlog.changes);
        let superseded = checkpointer.superseded(&backlog.changes, &newest);
        let meta = &mut checkpointer.meta;
        (meta.cut, meta.time) = (backlog.end, now);
        let (swept, placed) = self.archive.commit(meta, |update| {
            let swept = self.sweep_blocks(update, sweep, backlog, now)?;
            self.delete_superseded(update, superseded)?;
            write_rows(update, &backlog.changes)?;
            Ok((swept, write_blocks(update, newest, now)?))
        })?;
        self.journal.recycle(meta.checkpoint, backlog.end)?;
        let swept = swept + self.hand_over(checkpointer, placed);
        self.overlay.write().evict_through(backlog.ticket);
        self.refill_reserve(&checkpointer.meta)?;
        telemetry::checkpointed(backlog.changes.len(), swept);
        Ok(swept)
    }

    fn delete_superseded(
        &self,
        update: &mut Update<'_>,
        superseded: Superseded<'_>,
    ) -> Result<(), Fault> {
        let mut packer = Packer::default();
        for (key, ids) in superseded {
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

    /// Returns how many expired records it freed.
    fn hand_over(&self, checkpointer: &mut Checkpointer, placed: Placed<'_>) -> u64 {
        let mut archived = placed.archived.into_iter();
        for (key, count) in placed.blocks {
            let handle = self.catalog.write().insert(key);
            for change in archived.by_ref().take(count) {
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
        let mut freed = 0;
        for change in placed.dropped {
            let mut shard = self.shards.lock(change.hash);
            if let (true, Some(record)) = (shard.evict(change), change.entry.record()) {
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
        let once_used_bytes = meta.peak_stored_bytes.min(storage.allocated()?);
        storage.reserve.refill(once_used_bytes.saturating_sub(meta.stored_bytes))
    }
}

type Superseded<'a> = BTreeMap<BlockKey, HashSet<&'a RecordId>>;

impl Checkpointer {
    /// The archived records that the changes replace, by block.
    fn superseded<'a>(
        &mut self,
        all: &'a [Arc<Change>],
        newest: &[&'a Arc<Change>],
    ) -> Superseded<'a> {
        let indexed = all.iter().filter_map(|change| Some((change.replaces?, change.entry.id()?)));
        let shadowed = newest.iter().filter_map(|change| {
            let id = change.entry.id()?;
            let found = self
                .shadowed
                .find_entry(change.hash.for_table(), |(old, _)| old.entry.id() == Some(id));
            Some((found.ok()?.remove().0.1, id))
        });
        let mut superseded = Superseded::new();
        for (key, id) in indexed.chain(shadowed) {
            superseded.entry(key).or_default().insert(id);
        }
        superseded
    }
}

/// The last change of each key, in journal order.
fn newest_per_key(changes: &[Arc<Change>]) -> Vec<&Arc<Change>> {
    let mut seen: HashTable<&Change> = HashTable::with_capacity(changes.len());
    let mut newest = Vec::with_capacity(changes.len());
    for change in changes.iter().rev().filter(|change| change.entry.subject.is_some()) {
        let hash = change.hash.for_table();
        if seen.find(hash, |later| later.entry.id() == change.entry.id()).is_none() {
            seen.insert_unique(hash, change, |change| change.hash.for_table());
            newest.push(change);
        }
    }
    newest.reverse();
    newest
}

fn write_rows(update: &mut Update<'_>, changes: &[Arc<Change>]) -> Result<(), Fault> {
    let mut newest = BTreeMap::new();
    for row in changes.iter().flat_map(|change| &change.entry.rows) {
        newest.insert(&row.key, &row.value);
    }
    newest.into_iter().try_for_each(|(key, value)| update.set_row(key, value.as_deref()))
}

fn write_blocks<'a>(
    update: &mut Update<'_>,
    newest: Vec<&'a Arc<Change>>,
    now: Timestamp,
) -> Result<Placed<'a>, Fault> {
    let mut placed = Placed::default();
    let mut kept: Vec<(Timestamp, &Record, &Arc<Change>)> = Vec::with_capacity(newest.len());
    for change in newest {
        match change.entry.record().map(|record| (Packer::expiry(record), record)) {
            Some((expiry, record)) if now < expiry => kept.push((expiry, record, change)),
            _ => placed.dropped.push(change),
        }
    }
    kept.sort_by_key(|&(expiry, ..)| expiry);
    placed.blocks =
        update.add_blocks(kept.iter().map(|&(_, record, change)| (record, change.hash)), now)?;
    placed.archived = kept.into_iter().map(|(.., change)| change).collect();
    Ok(placed)
}
