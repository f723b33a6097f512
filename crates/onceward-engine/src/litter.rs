//! Changes that a checkpoint is done with, left for the next writers to free.
//!
//! Memory goes back to the allocator of the thread that took it. Freed by the thousand on the
//! checkpoint's thread, it would keep callers waiting for that allocator's lock.

use std::sync::Arc;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::change::Change;

#[derive(Default)]
pub(crate) struct Litter(CachePadded<Mutex<Vec<Arc<Change>>>>);

impl Litter {
    /// Frees what was left before, so that this never holds more than one checkpoint's worth.
    pub(crate) fn replace(&self, changes: Vec<Arc<Change>>) {
        let left = std::mem::replace(&mut *self.0.lock(), changes);
        drop(left);
    }

    pub(crate) fn free_one(&self) {
        let change = self.0.lock().pop();
        drop(change);
    }
}
