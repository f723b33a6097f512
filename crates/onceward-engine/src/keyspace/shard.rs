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
use crate::base::fault::ensure;
use crate::base::sync::{Mutex, MutexGuard};
use crate::base::workers::Worker;
use crate::format::directory::{DirectoryEntry, Kind};
use crate::format::hash::KeyHash;
use crate::journal::{Appended, ChangeNumber, Journal, Source};

/// A key whose newest write is in the journal's log, or is an open claim.
struct Recent {
    tag: u32,
    kind: Kind,
    number: ChangeNumber,
    ticket: Ticket,
    /// An open claim's is always here. Any other is decoded for its first duplicate.
    record: Option<Arc<Record>>,
}

/// A key's newest write.
pub(super) struct Found {
    /// Expired or not.
    pub(super) record: Option<Arc<Record>>,
    /// An answer about the key must wait for this.
    pub(super) ticket: Ticket,
    pub(super) source: Source,
    /// Its entry in the index, if it is archived.
    pub(super) place: Option<Place>,
}

impl Found {
    pub(super) const NOTHING: Self =
        Self { record: None, ticket: Ticket(0), source: Source::Nowhere, place: None };
}

/// Keys with a call that waits for a worker. Their later calls must queue behind it.
#[derive(Default)]
pub(super) struct QueuedKeys(pub(super) Vec<(KeyHash, Worker)>);

impl QueuedKeys {
    #[inline(always)]
    pub(super) fn worker_of(&self, hash: KeyHash) -> Option<Worker> {
        self.0.iter().find(|(other, _)| *other == hash).map(|(_, worker)| *worker)
    }
}

#[derive(Default)]
pub(crate) struct Shard {
    recent: HashTable<Recent>,
    pub(super) index: Index,
    pub(super) queued: QueuedKeys,
    /// Open claims whose next write somebody waits for.
    pub(super) watched: HashMap<KeyHash, Event>,
}

impl Shard {
    /// The key's newest write, unless that may be in the archive.
    #[inline(always)]
    pub(super) fn find_in_memory(
        &mut self,
        hash: KeyHash,
        id: &RecordId,
        journal: &Journal,
    ) -> Result<Option<Found>> {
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
                let (record, source) = (recent.record.clone(), Source::Journal(recent.number));
                return Ok(Some(Found { record, ticket: recent.ticket, source, place: None }));
            }
        }
        Ok((!self.index.has_tag(hash)).then_some(Found::NOTHING))
    }

    /// Brings what a search for this hash reads into the processor's cache.
    #[inline(always)]
    pub(super) fn touch(&self, hash: KeyHash) {
        let recent = self.recent.find(widen(hash.tag()), |recent| recent.tag == hash.tag());
        std::hint::black_box(recent.is_some() || self.index.has_tag(hash));
    }

    /// Makes `write` its key's newest, in place of the one at `source` and `place`. Returns whoever
    /// waits for that, to be woken once the shard is unlocked.
    #[inline(always)]
    pub(super) fn install(
        &mut self,
        (hash, source, place): (KeyHash, Source, Option<Place>),
        write: &Write,
        Appended { number, ticket, .. }: Appended,
    ) -> Result<Option<Event>> {
        let record = write.record().filter(|record| record.is_open()).cloned().map(Arc::new);
        let new =
            Recent { tag: hash.tag(), kind: Kind::of(write.record()), number, ticket, record };
        let replaced = match source {
            Source::Journal(old) => self.recent.find_mut(widen(new.tag), |it| it.number == old),
            _ => None,
        };
        match replaced {
            Some(recent) => *recent = new,
            None => _ = self.recent.insert_unique(widen(new.tag), new, |it| widen(it.tag)),
        }
        let was_indexed = place.is_none_or(|it| self.index.remove(IndexEntry::new(hash, it)));
        ensure(was_indexed, "a record that was found is in the index")?;
        Ok(if self.watched.is_empty() { None } else { self.watched.remove(&hash) })
    }

    pub(super) fn open_claims(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.recent
            .iter()
            .filter_map(|recent| recent.record.as_ref().filter(|record| record.is_open()))
    }

    /// Replaces the open claim for which `change` gives another. Returns whoever waits for that.
    pub(super) fn change_claim(
        &mut self,
        hash: KeyHash,
        change: impl Fn(&Record) -> Option<Record>,
    ) -> Option<Event> {
        let records = self.recent.iter_hash_mut(widen(hash.tag())).flat_map(|it| &mut it.record);
        for claim in records.filter(|record| record.is_open()) {
            *claim = change(claim).map_or(claim.clone(), Arc::new);
        }
        self.watched.remove(&hash)
    }

    /// The records of the recent keys that are not open claims.
    pub(crate) fn closed_records(
        &self,
        abandoned_only: bool,
        journal: &Journal,
    ) -> Result<Vec<Record>> {
        let is_wanted = |it: &&Recent| {
            it.kind == Kind::Abandoned || it.kind == Kind::Finished && !abandoned_only
        };
        let read = |it: &Recent| journal.read(it.number).map(|it| it.record().cloned()).transpose();
        self.recent.iter().filter(is_wanted).filter_map(read).collect()
    }

    /// Gives back the memory that a burst of writes has left.
    fn shrink(&mut self) {
        self.recent.shrink_to(2 * self.recent.len(), |recent| widen(recent.tag));
        self.queued.0.shrink_to_fit();
        self.watched.shrink_to_fit();
    }

    /// Ends a checkpointed write's time as a recent one, and indexes its entry if it has one.
    /// It does nothing, and says so, if the key has had a newer write.
    #[inline]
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

    /// Whether the record is its key's newest.
    pub(crate) fn is_indexed(&self, entry: &DirectoryEntry) -> bool {
        self.index.places(entry.hash).any(|place| place == Place::of(entry))
    }

    /// Has the index lead to a record's copy, and says whether the record was still its key's newest.
    pub(crate) fn reindex(&mut self, old: &DirectoryEntry, copy: &DirectoryEntry) -> bool {
        let was_indexed = self.unindex(old);
        if was_indexed {
            self.index.insert(IndexEntry::new(copy.hash, Place::of(copy)));
        }
        was_indexed
    }

    /// Says whether the record was still its key's newest.
    pub(crate) fn unindex(&mut self, entry: &DirectoryEntry) -> bool {
        self.index.remove(IndexEntry::new(entry.hash, Place::of(entry)))
    }
}

pub(crate) struct Shards(Box<[CachePadded<Mutex<Shard>>]>);

impl Shards {
    pub(crate) fn lock(&self, hash: KeyHash) -> MutexGuard<'_, Shard> {
        self.0[self.index_of(hash)].lock()
    }

    /// The wanted open claims of one shard, if there is a shard with this index.
    pub(crate) fn open_claims_at(
        &self,
        index: usize,
        wanted: impl Fn(&Record) -> bool,
    ) -> Option<Vec<Record>> {
        let shard = self.0.get(index)?.lock();
        Some(shard.open_claims().filter(|it| wanted(it)).map(|it| Record::clone(it)).collect())
    }

    pub(crate) fn shrink(&self) {
        self.each().for_each(|mut shard| shard.shrink());
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn index_of(&self, hash: KeyHash) -> usize {
        hash.bucket() & (self.0.len() - 1)
    }

    /// Locks the shards of all these keys. The order is fixed, so two callers cannot deadlock.
    pub(super) fn lock_many(&self, hashes: &[KeyHash]) -> LockedShards<'_> {
        let mut is_wanted = vec![false; self.0.len()];
        hashes.iter().for_each(|hash| is_wanted[self.index_of(*hash)] = true);
        let shards = self.0.iter().zip(is_wanted);
        let locked = shards.map(|(shard, is_wanted)| {
            let shard = is_wanted.then(|| shard.lock())?;
            let queued = shard.queued.0.len();
            Some((shard, queued))
        });
        LockedShards(locked.collect())
    }

    pub(crate) fn each(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.0.iter().map(|shard| shard.lock())
    }
}

/// The shards of a run, each with the length of its `queued`. Unlocking removes what the run added there.
pub(super) struct LockedShards<'a>(Vec<Option<(MutexGuard<'a, Shard>, usize)>>);

impl LockedShards<'_> {
    #[inline]
    pub(super) fn of(&mut self, hash: KeyHash) -> &mut Shard {
        let index = hash.bucket() & (self.0.len() - 1);
        &mut self.0[index].as_mut().expect("locked for this key").0
    }
}

impl Drop for LockedShards<'_> {
    fn drop(&mut self) {
        self.0.iter_mut().flatten().for_each(|(shard, queued)| shard.queued.0.truncate(*queued));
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
