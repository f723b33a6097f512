use onceward_core::{IdHash, RecordId};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// What stays the same through all openings of a store, and tells it from other stores.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) store: u64,
    pub(crate) hash_key: (u64, u64),
}

impl Identity {
    /// The store's [hash](onceward_core::Backend::hash) of an id.
    pub fn hash(&self, id: &RecordId) -> IdHash {
        IdHash(SipHasher13::new_with_keys(self.hash_key.0, self.hash_key.1).hash(id.as_bytes()))
    }
}
