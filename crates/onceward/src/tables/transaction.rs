use std::fmt;

use onceward_core::rules::Action;
use onceward_core::{Blob, Result, Span};

use super::KeyRange;

/// A tenant's own tables inside [`Claim::complete_with`](crate::Claim::complete_with).
///
/// Tables need no creating. A name takes 1 to 255 bytes, and a key up to 1,024. Reads see the
/// transaction's own writes. After any error here, nothing is committed.
pub struct Transaction<'a> {
    pub(super) tables: &'a mut dyn onceward_core::Transaction,
    pub(super) action: fn(Blob, Span) -> Action,
}

impl Transaction<'_> {
    /// Reads a value.
    pub fn get(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.tables.get(table, key.as_ref())
    }

    /// Reads the first `limit` keys and values in `range`, in byte order.
    pub fn range(
        &self,
        table: &str,
        range: impl KeyRange,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.tables.range(table, range.key_bounds(), limit)
    }

    /// Sets a value.
    pub fn put(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.tables.set(table, key.as_ref(), Some(value.as_ref()))
    }

    /// Removes a key, if it is there.
    pub fn remove(&mut self, table: &str, key: impl AsRef<[u8]>) -> Result<()> {
        self.tables.set(table, key.as_ref(), None)
    }

    /// Stores the closure's result as a final refusal, such as "insufficient funds", which retries
    /// get as [`Outcome::Failed`](crate::Outcome::Failed). The closure's writes still commit.
    pub fn mark_failed(&mut self) {
        self.action = Action::Fail;
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
