//! The steps of a checkpoint that work on the journal's frozen log. [`Upkeep`](super::Upkeep) runs
//! them in their order.

use std::collections::HashMap;

use onceward_core::{Result, Timestamp, codec};

use super::State;
use crate::archive::{Appended, NewRecord, Place};
use crate::catalog::Snapshot;
use crate::format::directory::{DirectoryRow, Kind};
use crate::format::frame::Location;
use crate::format::meta::Waste;
use crate::journal::{Change, ChangeNumber, Log, Source};
use crate::keyspace::Keyspace;

/// Where an earlier checkpoint put a write that the index does not know: an open claim, or a record
/// whose key changed while that checkpoint ran. The key's next write must remove it from there.
#[derive(Clone, Copy)]
pub(super) enum Saved {
    Claim,
    Archived(Location),
}

/// A frozen log, sorted out. The numbers are places in its list of changes.
pub(super) struct Changes<'a> {
    log: &'a Log,
    /// Each key's newest write is in one of these three. This one is in order of expiry.
    to_archive: Vec<usize>,
    open_claims: Vec<usize>,
    /// Removals, and records that have expired already.
    to_drop: Vec<usize>,
    /// What earlier checkpoints stored for the same keys, and what kind of waste it is now.
    replaced_records: Vec<(Location, Waste)>,
    pub(super) replaced_claims: Vec<&'a [u8]>,
}

impl<'a> Changes<'a> {
    pub(super) fn sort_out(
        log: &'a Log,
        saved: &mut HashMap<ChangeNumber, Saved>,
        now: Timestamp,
    ) -> Result<Self> {
        let (changes, none) = (log.changes(), Vec::new);
        let mut sorted = Self {
            log,
            to_archive: Vec::with_capacity(changes.len()),
            open_claims: none(),
            to_drop: none(),
            replaced_records: Vec::new(),
            replaced_claims: Vec::new(),
        };
        let mut is_replaced = vec![false; changes.len()];
        for (index, change) in changes.iter().enumerate().rev() {
            let waste = || Waste {
                bytes: 0,
                has_erased: change.erases,
                has_earlier_states: change.replaces_unfinished,
            };
            match change.replaces {
                Source::Nowhere => {}
                Source::Archive(location) => sorted.replaced_records.push((location, waste())),
                Source::Journal(number) => match log.index_of(number) {
                    Some(earlier) => is_replaced[earlier] = true,
                    None => match saved.remove(&number) {
                        Some(Saved::Claim) => sorted.replaced_claims.push(sorted.id(change)?),
                        Some(Saved::Archived(location)) => {
                            sorted.replaced_records.push((location, waste()))
                        }
                        None => {}
                    },
                },
            }
            match change.kind {
                _ if is_replaced[index] => {}
                Kind::Open => sorted.open_claims.push(index),
                Kind::Finished | Kind::Abandoned if now < change.expires_at => {
                    sorted.to_archive.push(index)
                }
                _ => sorted.to_drop.push(index),
            }
        }
        sorted.to_archive.reverse();
        sorted.to_archive.sort_by_key(|&index| changes[index].expires_at);
        Ok(sorted)
    }

    fn id(&self, change: &Change) -> Result<&'a [u8]> {
        codec::leading_bytes(self.log.encoded(change))
    }

    pub(super) fn new_records(&self) -> Vec<NewRecord<'a>> {
        let new_record = |&index: &usize| {
            let change = &self.log.changes()[index];
            let Change { hash, kind, expires_at, usage_bytes, .. } = *change;
            NewRecord { encoded: self.log.encoded(change), hash, kind, expires_at, usage_bytes }
        };
        self.to_archive.iter().map(new_record).collect()
    }

    /// Leaves out the open claims among these changes, and says whether there were any.
    pub(super) fn skip_claims(&mut self, replaced: &[ChangeNumber]) -> bool {
        let count = self.open_claims.len();
        self.open_claims
            .retain(|&index| replaced.binary_search(&self.log.number_of(index)).is_err());
        self.open_claims.len() < count
    }

    /// Each open claim's id and record.
    pub(super) fn claims(&self) -> impl Iterator<Item = Result<(&'a [u8], &'a [u8])>> {
        let changes = self.open_claims.iter().map(|&index| &self.log.changes()[index]);
        changes.map(|change| Ok((self.id(change)?, self.log.encoded(change))))
    }

    /// The directory rows that list replaced records, with those marked as removed. A record that
    /// has expired meanwhile has no row.
    pub(super) fn mark_replaced(
        &self,
        snapshot: &Snapshot,
        State { schedule, files, moved, .. }: &mut State,
    ) -> Result<Vec<DirectoryRow>> {
        let mut replaced = self.replaced_records.clone();
        for (location, _) in &mut replaced {
            while let Some(copy) = moved.remove(location) {
                *location = copy;
            }
        }
        replaced.sort_unstable_by_key(|(location, _)| *location);
        let mut rows: Vec<DirectoryRow> = Vec::new();
        for (location, mut waste) in replaced {
            if let Some(start) = schedule.row_before(location) {
                let mut row = rows
                    .pop_if(|row| row.start == start)
                    .map_or_else(|| snapshot.directory_row(start), Ok)?;
                if let Ok(index) = row.entries.binary_search_by_key(&location, |it| it.location) {
                    waste.bytes = row.entries[index].frame_bytes.into();
                    row.entries[index].kind = Kind::Removed;
                }
                rows.push(row);
            }
            files.add_waste(location.file, waste);
        }
        rows.iter().for_each(|row| schedule.replace(row.start, row));
        Ok(rows)
    }

    /// After the commit, moves each key to the index unless it has changed since. Returns how many
    /// expired records that freed.
    pub(super) fn hand_over(
        &self,
        appended: &Appended,
        keyspace: &Keyspace,
        saved: &mut HashMap<ChangeNumber, Saved>,
    ) -> Result<u64> {
        let (log, mut freed) = (self.log, 0);
        saved.extend(self.open_claims.iter().map(|&index| (log.number_of(index), Saved::Claim)));
        // Shard by shard, so that each is locked once, and its tables are fetched from memory once.
        let mut by_shard = vec![Vec::new(); keyspace.shards.count()];
        let expected_keys = self.to_archive.len() / by_shard.len() * 2 + 4;
        by_shard.iter_mut().for_each(|keys| keys.reserve(expected_keys));
        let entries = appended.rows.iter().flat_map(|row| &row.entries);
        for (&index, entry) in self.to_archive.iter().zip(entries) {
            by_shard[keyspace.shards.index_of(entry.hash)].push((log.number_of(index), entry));
        }
        for keys in by_shard {
            let Some((_, first)) = keys.first() else { continue };
            let mut shard = keyspace.shards.lock(first.hash);
            for (number, entry) in keys {
                if !shard.hand_over(entry.hash, number, Some(Place::of(entry))) {
                    saved.insert(number, Saved::Archived(entry.location));
                }
            }
        }
        for &index in self.to_drop.iter().filter(|&&index| !log.changes()[index].is_swept) {
            freed += u64::from(keyspace.free_recent(&log.expired(index)?)?);
        }
        Ok(freed)
    }
}
