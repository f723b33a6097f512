//! One shard's index of the archive, from 32 bits of a key's hash to its record's place.

use hashbrown::HashTable;

use crate::archive::Place;
use crate::format::hash::KeyHash;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, packed(2))]
pub(super) struct IndexEntry {
    tag: u32,
    place: Place,
}

const _: () = assert!(size_of::<IndexEntry>() == 10);

impl IndexEntry {
    pub(super) fn new(hash: KeyHash, place: Place) -> Self {
        Self { tag: hash.tag(), place }
    }
}

/// hashbrown reads both ends of a 64-bit hash.
pub(super) fn widen(tag: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(tag)
}

#[derive(Default)]
pub(super) struct Index(HashTable<IndexEntry>);

impl Index {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self(HashTable::with_capacity(capacity))
    }

    /// The records that may be those of a key with this hash.
    pub(super) fn places(&self, hash: KeyHash) -> impl Iterator<Item = Place> {
        let entries = self.0.iter_hash(widen(hash.tag()));
        entries.filter(move |entry| { entry.tag } == hash.tag()).map(|entry| entry.place)
    }

    #[inline(always)]
    pub(super) fn has_tag(&self, hash: KeyHash) -> bool {
        self.0.find(widen(hash.tag()), |entry| { entry.tag } == hash.tag()).is_some()
    }

    pub(super) fn insert(&mut self, entry: IndexEntry) {
        // Removals leave tombstones, and hashbrown answers them by doubling a table that is over
        // half full. A rebuild at the same size keeps memory level under steady expiry.
        if self.0.len() == self.0.capacity() {
            self.rebuild(self.0.len() + self.0.len() / 16 + 1);
        }
        self.0.insert_unique(widen(entry.tag), entry, |entry| widen(entry.tag));
    }

    /// Says whether the entry was there.
    pub(super) fn remove(&mut self, wanted: IndexEntry) -> bool {
        let found = self.0.find_entry(widen(wanted.tag), |entry| *entry == wanted);
        let was_there = found.map(|entry| entry.remove()).is_ok();
        if self.0.capacity() > 64.max(self.0.len() * 4) {
            self.rebuild(self.0.len() * 2);
        }
        was_there
    }

    fn rebuild(&mut self, capacity: usize) {
        for entry in std::mem::replace(&mut self.0, HashTable::with_capacity(capacity)) {
            self.0.insert_unique(widen(entry.tag), entry, |entry| widen(entry.tag));
        }
    }
}
