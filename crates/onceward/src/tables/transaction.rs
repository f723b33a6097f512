use std::fmt;
use std::sync::OnceLock;

use onceward_core::rules::Action;
use onceward_core::{Blob, Error, Result, Row, Span, TenantName};

use crate::codec::encryption::{Encryption, RowPlace};
use crate::tables::range::KeyRange;

/// A tenant's own tables inside [`Claim::complete_with`](crate::Claim::complete_with).
///
/// Tables need no creating. A name takes 1 to 255 bytes, and a key up to 1,024. Reads see the
/// transaction's own writes. After any error here, nothing is committed.
pub struct Transaction<'a> {
    pub(super) tables: &'a mut dyn onceward_core::Transaction,
    pub(super) values: Values<'a>,
    pub(super) action: fn(Blob, Span) -> Action,
    /// A value that did not decrypt fails the commit, even if the closure carries on.
    pub(super) failure: OnceLock<Error>,
}

/// Converts the values of one tenant's rows to and from their stored form.
pub(super) struct Values<'a> {
    pub(super) encryption: &'a Encryption,
    pub(super) tenant: &'a TenantName,
}

impl Values<'_> {
    fn place<'t>(&self, table: &'t str, key: &[u8]) -> RowPlace<'t> {
        RowPlace { table, id: self.tenant.id(key) }
    }

    pub(super) fn read(
        &self,
        table: &str,
        key: &[u8],
        stored: Option<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>> {
        stored
            .map(|stored| self.encryption.decrypt_row(&self.place(table, key), &stored))
            .transpose()
    }

    pub(super) fn read_rows(&self, table: &str, mut rows: Vec<Row>) -> Result<Vec<Row>> {
        for (key, value) in &mut rows {
            *value = self.encryption.decrypt_row(&self.place(table, key), value)?;
        }
        Ok(rows)
    }
}

impl Transaction<'_> {
    fn noted<T>(&self, read: Result<T>) -> Result<T> {
        read.map_err(|error| self.failure.get_or_init(|| error).clone())
    }

    /// Reads a value.
    pub fn get(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let stored = self.tables.get(table, key.as_ref())?;
        self.noted(self.values.read(table, key.as_ref(), stored))
    }

    /// Reads the first `limit` keys and values in `range`, in byte order.
    pub fn range(
        &self,
        table: &str,
        range: impl KeyRange,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let stored = self.tables.range(table, range.key_bounds(), limit)?;
        self.noted(self.values.read_rows(table, stored))
    }

    /// Sets a value.
    pub fn put(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        let place = self.values.place(table, key.as_ref());
        let stored = self.values.encryption.encrypt_row(&place, value.as_ref());
        self.tables.set(table, key.as_ref(), Some(&stored))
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
