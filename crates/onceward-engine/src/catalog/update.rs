//! The changes of one commit, with the meta row's totals kept in step.

use onceward_core::{Result, codec};
use redb::WriteTransaction;

use super::contained::Contained;
use super::{Catalog, Fault, META, Table, row};
use crate::archive::Appended;
use crate::format::directory::DirectoryRow;
use crate::format::meta::Meta;

pub(crate) struct Update<'a> {
    catalog: &'a Catalog,
    meta: &'a mut Meta,
    meta_table: Contained<redb::Table<'a, u128, &'static [u8]>>,
    /// In the order of [`Table::ALL`].
    tables: Vec<Contained<redb::Table<'a, &'static [u8], &'static [u8]>>>,
    sealed: Vec<u8>,
}

impl<'a> Update<'a> {
    pub(super) fn new(
        catalog: &'a Catalog,
        transaction: &'a WriteTransaction,
        meta: &'a mut Meta,
    ) -> Result<Self, Fault> {
        let open = |table: &Table| Ok(Contained::new(transaction.open_table(table.definition())?));
        let tables = Table::ALL.iter().map(open).collect::<Result<_, Fault>>()?;
        Ok(Self {
            catalog,
            meta,
            meta_table: Contained::new(transaction.open_table(META)?),
            tables,
            sealed: Vec::new(),
        })
    }

    /// Sets or removes a row.
    pub(crate) fn set(&mut self, table: Table, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.catalog.guard(|| self.set_unguarded(table, key, value))
    }

    fn set_unguarded(
        &mut self,
        table: Table,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<(), Fault> {
        let records_in = |value| match table {
            Table::Directory => DirectoryRow::count_live(value),
            _ => Ok(0),
        };
        let (rows, digest) =
            (&mut self.tables[table as usize], &mut self.meta.digests[table as usize]);
        let old = match value {
            Some(value) => {
                *digest = digest.wrapping_add(row::seal(key, value, &mut self.sealed));
                self.meta.records += records_in(value)?;
                rows.insert(key, self.sealed.as_slice())?
            }
            None => rows.remove(key)?,
        };
        if let Some(old) = &old {
            let (value, checksum) = row::unseal(key, old.value())?;
            *digest = digest.wrapping_sub(checksum);
            self.meta.records = self.meta.records.saturating_sub(records_in(value)?);
        }
        Ok(())
    }

    /// Stores a directory row, or removes it if it has no live record.
    pub(crate) fn set_directory_row(&mut self, row: &DirectoryRow) -> Result<()> {
        let value = row.live().next().map(|_| row.encode());
        self.set(Table::Directory, &row.start.to_key(), value.as_deref())
    }

    pub(crate) fn add_appended(&mut self, appended: &Appended) -> Result<()> {
        for (number, info) in &appended.files {
            self.set(Table::Files, &number.to_key(), Some(&codec::encode(info)))?;
        }
        appended.rows.iter().try_for_each(|row| self.set_directory_row(row))
    }

    pub(super) fn finish(mut self) -> Result<(), Fault> {
        self.meta.commit += 1;
        row::seal(&0u128.to_be_bytes(), &codec::encode(self.meta), &mut self.sealed);
        self.meta_table.insert(0, self.sealed.as_slice())?;
        Ok(())
    }
}
