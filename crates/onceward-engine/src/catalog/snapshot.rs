//! Reading the catalog as of one commit.

use std::ops::{Bound, ControlFlow, RangeBounds};
use std::sync::Arc;

use onceward_core::{Result, codec};
use redb::{ReadTransaction, ReadableTable};
use serde::de::DeserializeOwned;

use super::contained::Contained;
use super::{CatalogFile, Fault, META, Table, page, row};
use crate::base::fault::damaged;
use crate::format::directory::DirectoryRow;
use crate::format::frame::Location;

/// While one lives, redb cannot reuse pages that later commits free.
pub(crate) struct Snapshot {
    pub(super) transaction: Contained<ReadTransaction>,
    file: Arc<CatalogFile>,
}

impl Snapshot {
    pub(super) fn new(file: Arc<CatalogFile>, transaction: ReadTransaction) -> Self {
        Self { file, transaction: Contained::new(transaction) }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
        self.file.guard(|| page::with_own_rows(read))
    }

    /// The meta row, of either format.
    pub(crate) fn meta<T: DeserializeOwned>(&self) -> Result<T> {
        // Every page is checked, because this first read brings redb's list of tables into its cache.
        self.file.guard(|| {
            let table = self.transaction.open_table(META)?;
            let stored =
                table.get(0)?.ok_or_else(|| Fault::Check("its meta row is missing".into()))?;
            Ok(codec::decode(row::unseal(&0u128.to_be_bytes(), stored.value())?.0)?)
        })
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read(|| {
            let table = self.transaction.open_table(table.definition())?;
            if let Some(stored) = table.get(key)? {
                return Ok(Some(row::unseal(key, stored.value())?.0.to_vec()));
            }
            // A row whose key has rotted would look absent. It would also lie beside this gap.
            let mut gap = table.lower_bound(Bound::Included(key))?;
            for (neighbour, is_before) in [(gap.peek_prev()?, true), (gap.peek_next()?, false)] {
                let Some((neighbour, stored)) = neighbour else { continue };
                row::unseal(neighbour.value(), stored.value())?;
                let (low, high) =
                    if is_before { (neighbour.value(), key) } else { (key, neighbour.value()) };
                ascending(Some(low), high)?;
            }
            Ok(None)
        })
    }

    /// A row that must be there.
    pub(crate) fn directory_row(&self, start: Location) -> Result<DirectoryRow> {
        let value = self.get(Table::Directory, &start.to_key())?;
        let value =
            value.ok_or_else(|| damaged(self.file.storage.path(), "a directory row is missing"))?;
        DirectoryRow::decode(&start.to_key(), &value)
    }

    /// Visits rows in order, and returns the digest of those it saw.
    pub(crate) fn range(
        &self,
        table: Table,
        bounds: (Bound<&[u8]>, Bound<&[u8]>),
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        self.read(|| {
            let table = self.transaction.open_table(table.definition())?;
            let (mut digest, mut previous) = (0u64, Vec::new());
            // redb would skip, or stop at, a row whose key has rotted out of the bounds. So the
            // rows just outside them are checked too.
            if let Some((key, stored)) = table.lower_bound(bounds.0)?.peek_prev()? {
                row::unseal(key.value(), stored.value())?;
            }
            for found in table.range((bounds.0, Bound::Unbounded))? {
                let (key, stored) = found?;
                let (value, checksum) = row::unseal(key.value(), stored.value())?;
                ascending(Some(previous.as_slice()), key.value())?;
                if !RangeBounds::<[u8]>::contains(&bounds, key.value()) {
                    break;
                }
                key.value().clone_into(&mut previous);
                digest = digest.wrapping_add(checksum);
                if visit(key.value(), value)?.is_break() {
                    break;
                }
            }
            Ok(digest)
        })
    }

    /// Visits every row, and then checks against the meta row's `digests` that none was missing.
    pub(crate) fn each(
        &self,
        table: Table,
        digests: &[u64; 4],
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let everything = (Bound::Unbounded, Bound::Unbounded);
        let digest = self
            .range(table, everything, |key, value| visit(key, value).map(ControlFlow::Continue))?;
        if digest != digests[table as usize] {
            return Err(damaged(
                self.file.storage.path(),
                format!("its table {:?} is incomplete", table.name()),
            ));
        }
        Ok(())
    }

    /// For a salvage: visits the intact rows from one end, until redb fails.
    pub(crate) fn each_intact(
        &self,
        table: Table,
        backward: bool,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.read(|| {
            let table = self.transaction.open_table(table.definition())?;
            let mut rows = table.iter()?;
            while let Some((key, stored)) =
                if backward { rows.next_back() } else { rows.next() }.transpose()?
            {
                if let Ok((value, _)) = row::unseal(key.value(), stored.value()) {
                    visit(key.value(), value)?;
                }
            }
            Ok(())
        })
    }
}

/// Also ends a walk that a damaged page has turned into a loop.
fn ascending<K: Ord>(previous: Option<K>, key: K) -> Result<(), Fault> {
    if previous >= Some(key) { Err(Fault::Check("rows are out of order".into())) } else { Ok(()) }
}
