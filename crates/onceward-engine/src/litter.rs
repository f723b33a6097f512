//! Changes that a checkpoint is done with, left for the next writers to free.
//!
//! Memory goes back to the allocator of the thread that took it. Freed by the thousand on the
//! checkpoint's thread, it would keep callers waiting for that allocator's lock.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::change::Change;
use crate::sync::Mutex;

#[derive(Default)]
pub(crate) struct Litter(CachePadded<Mutex<Vec<Arc<Change>>>>);

impl Litter {
    /// Frees what was left before, so that this never holds more than one checkpoint's worth.
    pub(crate) fn leave(
        &self,
        archived: impl ExactSizeIterator<Item = Arc<Change>>,
        mut outdated: Vec<Arc<Change>>,
    ) {
        // In turns, as writes take them, so that the allocator can hand each straight back.
        let mut spent = Vec::with_capacity(archived.len() + outdated.len());
        for change in archived {
            spent.push(change);
            spent.extend(outdated.pop());
        }
        spent.append(&mut outdated);
        self.replace(spent);
    }

    pub(crate) fn free_one(&self) {
        let change = self.0.lock().pop();
        drop(change);
    }

    /// For an idle store, which has no writers to do it.
    pub(crate) fn free_all(&self) {
        self.replace(Vec::new());
    }

    fn replace(&self, changes: Vec<Arc<Change>>) {
        let left = std::mem::replace(&mut *self.0.lock(), changes);
        drop(left);
    }
}
