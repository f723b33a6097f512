//! A slice of the keys, under one lock: where each key's newest write is.
//!
//! A key is either recent or in the index, never both. A write makes it recent, and a checkpoint
//! moves it to the index. An open claim stays recent for as long as it is open.

use std::collections::HashMap;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use event_listener::Event;
use hashbrown::HashTable;
use onceward_core::{Record, RecordId, Result, Ticket, Write};

use super::index::{Index, IndexEntry, widen};
use crate::archive::Place;
use crate::base::sync::{Mutex, MutexGuard};
use crate::format::directory::DirectoryEntry;
use crate::format::hash::KeyHash;
use crate::journal::{ChangeNumber, Journal};

/// A key whose newest write is in the journal's log, or is an open claim.
#[derive(Clone)]
pub(super) struct Recent {
    pub(super) tag: u32,
    pub(super) number: ChangeNumber,
    /// An answer about the key must wait until this is durable.
    pub(super) ticket: Ticket,
    /// An open claim's is always here. Any other is decoded for its first duplicate.
    pub(super) record: Option<Arc<Record>>,
}

#[derive(Default)]
pub(crate) struct Shard {
    recent: HashTable<Recent>,
    pub(super) index: Index,
    /// Keys with a call that waits for a worker. Their later calls must queue behind it.
    pub(super) queued: Vec<KeyHash>,
    /// Open claims whose next write somebody waits for.
    pub(super) watched: HashMap<KeyHash, Event>,
}

impl Shard {
    /// The key's entry, with its record unless the write was a removal.
    pub(super) fn find_recent(
        &mut self,
        hash: KeyHash,
        id: &RecordId,
        journal: &Journal,
    ) -> Result<Option<Recent>> {
        for recent in
            self.recent.iter_hash_mut(widen(hash.tag())).filter(|recent| recent.tag == hash.tag())
        {
            let is_the_key = match &recent.record {
                Some(record) => record.id == *id,
                None => match journal.read(recent.number)? {
                    Write::Put(record) | Write::Restore(record) => {
                        recent.record.insert(record.into()).id == *id
                    }
                    Write::Remove(removed) => removed == *id,
                },
            };
            if is_the_key {
                return Ok(Some(recent.clone()));
            }
        }
        Ok(None)
    }

    pub(super) fn set_recent(&mut self, replaced: Option<ChangeNumber>, new: Recent) {
        match replaced
            .and_then(|old| self.recent.find_mut(widen(new.tag), |recent| recent.number == old))
        {
            Some(recent) => *recent = new,
            None => {
                self.recent.insert_unique(widen(new.tag), new, |recent| widen(recent.tag));
            }
        }
    }

    pub(super) fn open_claims(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.recent
            .iter()
            .filter_map(|recent| recent.record.as_ref().filter(|record| record.is_open()))
    }

    /// Ends a checkpointed write's time as a recent one, and indexes its entry if it has one.
    /// It does nothing, and says so, if the key has had a newer write.
    pub(crate) fn hand_over(
        &mut self,
        hash: KeyHash,
        number: ChangeNumber,
        archived: Option<Place>,
    ) -> bool {
        let Ok(recent) =
            self.recent.find_entry(widen(hash.tag()), |recent| recent.number == number)
        else {
            return false;
        };
        recent.remove();
        if let Some(place) = archived {
            self.index.insert(IndexEntry::new(hash, place));
        }
        true
    }

    /// Says whether the record was still its key's newest.
    pub(crate) fn unindex(&mut self, entry: &DirectoryEntry) -> bool {
        self.index.remove(IndexEntry::new(entry.hash, Place::of(entry)))
    }
}

pub(crate) struct Shards(Box<[CachePadded<Mutex<Shard>>]>);

impl Shards {
    pub(crate) fn lock(&self, hash: KeyHash) -> MutexGuard<'_, Shard> {
        self.0[hash.bucket() & (self.0.len() - 1)].lock()
    }

    pub(super) fn each(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.0.iter().map(|shard| shard.lock())
    }
}

/// Fills the index at opening, in a batch for each shard. In the order of the archive, each insert
/// would miss the processor's caches.
pub(crate) struct ShardLoader(Vec<(Index, Vec<IndexEntry>)>);

impl ShardLoader {
    const BATCH_ENTRIES: usize = 8 << 10;

    pub(crate) fn new(shards: usize, records: u64) -> Self {
        let shards = shards.next_power_of_two().min(256);
        Self(
            (0..shards)
                .map(|_| (Index::with_capacity(records as usize / shards), Vec::new()))
                .collect(),
        )
    }

    pub(crate) fn add(&mut self, entry: &DirectoryEntry) {
        let shard = entry.hash.bucket() & (self.0.len() - 1);
        let (index, batch) = &mut self.0[shard];
        batch.push(IndexEntry::new(entry.hash, Place::of(entry)));
        if batch.len() == Self::BATCH_ENTRIES {
            batch.drain(..).for_each(|entry| index.insert(entry));
        }
    }

    pub(crate) fn finish(self) -> Shards {
        let shard = |(mut index, batch): (Index, Vec<IndexEntry>)| {
            batch.into_iter().for_each(|entry| index.insert(entry));
            CachePadded::new(Mutex::new(Shard { index, ..Shard::default() }))
        };
        Shards(self.0.into_iter().map(shard).collect())
    }
}
