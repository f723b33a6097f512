//! Striped locks, which make a read and a write of one key atomic in a store that has no such call.

use std::hash::{BuildHasher, RandomState};

use parking_lot::{Mutex, MutexGuard};

use crate::keys::Key;

/// So many that 1,024 callers with different keys rarely wait for each other's syncs.
const STRIPES: usize = 1 << 16;

pub struct Stripes {
    locks: Vec<Mutex<()>>,
    hasher: RandomState,
}

impl Default for Stripes {
    fn default() -> Self {
        Self { locks: (0..STRIPES).map(|_| Mutex::new(())).collect(), hasher: RandomState::new() }
    }
}

impl Stripes {
    pub fn lock(&self, key: &Key) -> MutexGuard<'_, ()> {
        self.locks[self.hasher.hash_one(key) as usize % STRIPES].lock()
    }
}
