//! What a checkpoint must write, boiled down from the journal's backlog.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use hashbrown::HashTable;
use onceward_core::{Blob, RecordId, Timestamp};

use crate::archive::{BlockKey, Packer};
use crate::change::Change;
use crate::pacing::Pacer;
use crate::shard::KeyHash;

/// Archived records whose key is still hot: open claims, and records that changed while their
/// checkpoint ran. The index does not know them, so the key's next checkpoint looks here.
pub(crate) type Shadowed = HashTable<(Arc<Change>, BlockKey)>;

#[derive(Default)]
pub(crate) struct Plan {
    /// The newest change of each key that has a live record, in order of expiry.
    pub(crate) kept: Vec<(Timestamp, Arc<Change>)>,
    /// The newest change of each other key: a removal, or a record that has expired already.
    pub(crate) dropped: Vec<Arc<Change>>,
    /// The changes that newer ones have made pointless.
    pub(crate) outdated: Vec<Arc<Change>>,
    /// The archived records that all these replace, by block.
    pub(crate) superseded: BTreeMap<BlockKey, HashSet<RecordId>>,
    pub(crate) rows: BTreeMap<Blob, Option<Blob>>,
}

#[derive(Clone, Copy)]
enum Place {
    Kept(u32),
    Dropped(u32),
}

impl Plan {
    pub(crate) fn new(
        changes: Vec<Arc<Change>>,
        shadowed: &mut Shadowed,
        now: Timestamp,
        pacer: &Pacer<'_>,
    ) -> Self {
        let mut plan = Self::default();
        let mut seen: HashTable<(KeyHash, Place)> = HashTable::with_capacity(changes.len());
        for change in changes.into_iter().rev() {
            pacer.step();
            for row in &change.entry.rows {
                plan.rows.entry(row.key.clone()).or_insert_with(|| row.value.clone());
            }
            let (Some(id), hash) = (change.entry.id(), change.hash) else { continue };
            let same_key = |other: &Change| other.hash == hash && other.entry.id() == Some(id);
            let shadow = shadowed.find_entry(hash.for_table(), |(old, _)| same_key(old));
            for block in
                change.replaces.into_iter().chain(shadow.ok().map(|entry| entry.remove().0.1))
            {
                plan.superseded.entry(block).or_default().insert(id.clone());
            }
            if seen
                .find(hash.for_table(), |&(other, place)| other == hash && same_key(plan.at(place)))
                .is_some()
            {
                plan.outdated.push(change);
                continue;
            }
            let place = plan.push(change, now);
            seen.insert_unique(hash.for_table(), (hash, place), |(hash, _)| hash.for_table());
        }
        plan.kept.reverse();
        plan.kept.sort_by_key(|&(expiry, _)| expiry);
        plan
    }

    fn push(&mut self, change: Arc<Change>, now: Timestamp) -> Place {
        match change.entry.record().map(Packer::expiry) {
            Some(expiry) if now < expiry => {
                self.kept.push((expiry, change));
                Place::Kept(self.kept.len() as u32 - 1)
            }
            _ => {
                self.dropped.push(change);
                Place::Dropped(self.dropped.len() as u32 - 1)
            }
        }
    }

    fn at(&self, place: Place) -> &Change {
        match place {
            Place::Kept(index) => &self.kept[index as usize].1,
            Place::Dropped(index) => &self.dropped[index as usize],
        }
    }
}
