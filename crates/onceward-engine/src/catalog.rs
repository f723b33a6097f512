//! Gives each block a 4-byte name, which keeps index entries small.

use std::collections::BTreeMap;

use onceward_core::Timestamp;

use crate::archive::BlockKey;

/// A block's short name. It is reused once the block is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockHandle(u32);

#[derive(Default)]
pub(crate) struct Catalog {
    keys: Vec<BlockKey>,
    handles: BTreeMap<BlockKey, BlockHandle>,
    free: Vec<BlockHandle>,
}

impl Catalog {
    pub(crate) fn insert(&mut self, key: BlockKey) -> BlockHandle {
        let handle = self.free.pop().unwrap_or_else(|| {
            self.keys.push(key);
            BlockHandle(self.keys.len() as u32 - 1)
        });
        self.keys[handle.0 as usize] = key;
        self.handles.insert(key, handle);
        handle
    }

    /// No index entry may name the block any more.
    pub(crate) fn remove(&mut self, key: BlockKey) {
        self.free.extend(self.handles.remove(&key));
    }

    pub(crate) fn contains(&self, key: BlockKey) -> bool {
        self.handles.contains_key(&key)
    }

    pub(crate) fn key(&self, handle: BlockHandle) -> BlockKey {
        self.keys[handle.0 as usize]
    }

    /// The block that expired first, if any has.
    pub(crate) fn first_expired(&self, now: Timestamp) -> Option<(BlockKey, BlockHandle)> {
        let (&key, &handle) = self.handles.first_key_value()?;
        (key.expires_at <= now).then_some((key, handle))
    }
}
