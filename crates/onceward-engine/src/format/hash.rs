//! The hash by which the index finds a record.

use onceward_core::IdHash;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// The secret key of the hash, so that clients cannot choose keys that collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HashSeed(pub(crate) u64, pub(crate) u64);

impl HashSeed {
    /// `mask` is [`Config::hash_mask`](crate::Config::hash_mask).
    pub(crate) fn hasher(self, mask: u64) -> KeyHasher {
        KeyHasher {
            sip: SipHasher13::new_with_keys(self.0, self.1),
            mask: mask & ((1 << KeyHash::BITS) - 1),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct KeyHasher {
    sip: SipHasher13,
    mask: u64,
}

impl KeyHasher {
    pub(crate) fn hash(&self, id: &[u8]) -> KeyHash {
        self.shorten(self.whole_hash(id))
    }

    pub(crate) fn whole_hash(&self, id: &[u8]) -> IdHash {
        IdHash(self.sip.hash(id))
    }

    pub(crate) fn shorten(&self, hash: IdHash) -> KeyHash {
        KeyHash(hash.0 & self.mask)
    }
}

/// 40 bits of a record id's hash. Hashes collide, so a lookup also compares the whole id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KeyHash(pub(super) u64);

impl KeyHash {
    pub(super) const BITS: u32 = 40;

    /// The top 8 bits, which pick a shard or a worker.
    pub(crate) fn bucket(self) -> usize {
        (self.0 >> 32) as usize
    }

    /// The other 32, which a shard's tables keep.
    pub(crate) fn tag(self) -> u32 {
        self.0 as u32
    }
}
