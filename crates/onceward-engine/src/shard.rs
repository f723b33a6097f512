//! A slice of the key space: its hot records and its index of the archive, under one lock.
//!
//! A key is in at most one of the two. Whatever makes it hot takes it out of the index.

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use crate::catalog::BlockHandle;
use crate::config::Config;
use crate::hot::HotKeys;
use crate::sync::{Mutex, MutexGuard};

/// The secret key of the hash, so that clients cannot choose keys that collide.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct HashSeed(pub(crate) u64, pub(crate) u64);

/// SipHash-1-3 of a record id. The high half picks the shard; the index keeps the low half.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct KeyHash(u64);

impl KeyHash {
    pub(crate) fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }

    pub(crate) fn from_bytes(bytes: [u8; 8]) -> Self {
        Self(u64::from_le_bytes(bytes))
    }

    pub(crate) fn for_table(self) -> u64 {
        spread(self.tag())
    }

    pub(crate) fn pick(self, count: usize) -> usize {
        (((self.0 >> 32) * count as u64) >> 32) as usize
    }

    /// Sorts hashes that collide next to each other.
    pub(crate) fn index_order(self) -> u64 {
        self.0.rotate_left(32)
    }

    fn tag(self) -> u32 {
        self.0 as u32
    }
}

/// hashbrown reads both ends of a 64-bit hash.
fn spread(tag: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(tag)
}

pub(crate) struct Shards {
    hasher: SipHasher13,
    mask: u64,
    shards: Box<[CachePadded<Mutex<Shard>>]>,
}

impl Shards {
    /// Sized for `records`, so that loading the index need not grow it.
    pub(crate) fn new(seed: HashSeed, config: &Config, records: u64) -> Self {
        let each = (records / config.shards as u64) as usize;
        let shard = |_| {
            CachePadded::new(Mutex::new(Shard {
                index: HashTable::with_capacity(each),
                ..Shard::default()
            }))
        };
        let hasher = SipHasher13::new_with_keys(seed.0, seed.1);
        Self { hasher, mask: config.hash_mask, shards: (0..config.shards).map(shard).collect() }
    }

    pub(crate) fn hash(&self, id: &[u8]) -> KeyHash {
        KeyHash(self.hasher.hash(id) & self.mask)
    }

    pub(crate) fn lock(&self, hash: KeyHash) -> MutexGuard<'_, Shard> {
        self.shards[hash.pick(self.shards.len())].lock()
    }

    pub(crate) fn share_a_shard(&self, a: KeyHash, b: KeyHash) -> bool {
        a.pick(self.shards.len()) == b.pick(self.shards.len())
    }

    pub(crate) fn loader(&mut self) -> IndexLoader<'_> {
        IndexLoader(self.shards.iter_mut().map(|shard| (shard.get_mut(), Vec::new())).collect())
    }

    pub(crate) fn each(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(|shard| shard.lock())
    }

    /// Whether the index would take one for the other.
    pub(crate) fn collide(&self, a: KeyHash, b: KeyHash) -> bool {
        a.tag() == b.tag() && self.share_a_shard(a, b)
    }
}

/// Fills the index in a batch for each shard. In the order of the archive, each insert would miss
/// the CPU's caches. What is left goes in when it is dropped.
pub(crate) struct IndexLoader<'a>(Vec<(&'a mut Shard, Vec<IndexEntry>)>);

impl IndexLoader<'_> {
    const BATCH_ENTRIES: usize = 16 << 10;

    pub(crate) fn add(&mut self, hash: KeyHash, block: BlockHandle) {
        let shard = hash.pick(self.0.len());
        let (shard, batch) = &mut self.0[shard];
        batch.push(IndexEntry { tag: hash.tag(), block });
        if batch.len() == Self::BATCH_ENTRIES {
            batch.drain(..).for_each(|entry| shard.insert(entry));
        }
    }
}

impl Drop for IndexLoader<'_> {
    fn drop(&mut self) {
        for (shard, batch) in self.0.drain(..) {
            batch.into_iter().for_each(|entry| shard.insert(entry));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct IndexEntry {
    tag: u32,
    block: BlockHandle,
}

const _: () = assert!(size_of::<IndexEntry>() == 8);

#[derive(Default)]
pub(crate) struct Shard {
    pub(crate) hot: HotKeys,
    index: HashTable<IndexEntry>,
    /// Keys with a call waiting in a lane. Their later calls must queue behind it.
    pub(crate) deferred: Vec<KeyHash>,
}

impl Shard {
    /// The blocks that may hold a key with this hash.
    pub(crate) fn candidates(&self, hash: KeyHash) -> impl Iterator<Item = BlockHandle> {
        let entries = self.index.iter_hash(hash.for_table());
        entries.filter(move |entry| entry.tag == hash.tag()).map(|entry| entry.block)
    }

    pub(crate) fn index(&mut self, hash: KeyHash, block: BlockHandle) {
        self.insert(IndexEntry { tag: hash.tag(), block });
    }

    fn insert(&mut self, entry: IndexEntry) {
        // Removals leave tombstones, and hashbrown answers them by doubling a table that is over
        // half full. A rebuild at the same size keeps memory level under steady expiry.
        if self.index.len() == self.index.capacity() {
            self.rebuild_index(self.index.len() + self.index.len() / 16 + 1);
        }
        self.index.insert_unique(spread(entry.tag), entry, |entry| spread(entry.tag));
    }

    pub(crate) fn unindex(&mut self, hash: KeyHash, block: BlockHandle) {
        let wanted = IndexEntry { tag: hash.tag(), block };
        if let Ok(entry) = self.index.find_entry(hash.for_table(), |entry| *entry == wanted) {
            entry.remove();
        }
        if self.index.capacity() > 64.max(self.index.len() * 4) {
            self.rebuild_index(self.index.len() * 2);
        }
    }

    fn rebuild_index(&mut self, capacity: usize) {
        for entry in std::mem::replace(&mut self.index, HashTable::with_capacity(capacity)) {
            self.index.insert_unique(spread(entry.tag), entry, |entry| spread(entry.tag));
        }
    }
}
