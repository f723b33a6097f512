use std::fmt;

use onceward_core::Result;

use super::KeyRange;

/// A tenant's own tables inside [`Claim::complete_with`](crate::Claim::complete_with).
///
/// Tables need no creating. A name takes 1 to 255 bytes, and a key up to 1,024. Reads see the
/// transaction's own writes. After any error here, nothing is committed.
pub struct Transaction<'a>(pub(super) &'a mut dyn onceward_core::Transaction);

impl Transaction<'_> {
    /// Reads a value.
    pub fn get(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.0.get(table, key.as_ref())
    }

    /// Reads the first `limit` keys and values in `range`, in byte order.
    pub fn range(
        &self,
        table: &str,
        range: impl KeyRange,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.0.range(table, range.key_bounds(), limit)
    }

    /// Sets a value.
    pub fn put(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.0.set(table, key.as_ref(), Some(value.as_ref()))
    }

    /// Removes a key, if it is there.
    pub fn remove(&mut self, table: &str, key: impl AsRef<[u8]>) -> Result<()> {
        self.0.set(table, key.as_ref(), None)
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
