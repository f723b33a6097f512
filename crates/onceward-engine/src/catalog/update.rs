//! The changes of one commit, with the meta row's totals kept in step.

use std::collections::BTreeSet;

use onceward_core::{Blob, Result, codec};
use redb::WriteTransaction;

use super::contained::Contained;
use super::{CatalogFile, Fault, META, Table, row, row_bytes};
use crate::format::directory::DirectoryRow;
use crate::format::frame::FileNumber;
use crate::format::meta::{FileInfo, Meta};

pub(crate) struct Update<'a> {
    file: &'a CatalogFile,
    meta: &'a mut Meta,
    changed: Option<&'a mut BTreeSet<(Table, Blob)>>,
    meta_table: Contained<redb::Table<'a, u128, &'static [u8]>>,
    /// In the order of [`Table::ALL`].
    tables: Vec<Contained<redb::Table<'a, &'static [u8], &'static [u8]>>>,
    sealed: Vec<u8>,
}

impl<'a> Update<'a> {
    pub(super) fn new(
        file: &'a CatalogFile,
        transaction: &'a WriteTransaction,
        meta: &'a mut Meta,
        changed: Option<&'a mut BTreeSet<(Table, Blob)>>,
    ) -> Result<Self, Fault> {
        let open = |table: &Table| Ok(Contained::new(transaction.open_table(table.definition())?));
        let tables = Table::ALL.iter().map(open).collect::<Result<_, Fault>>()?;
        Ok(Self {
            file,
            meta,
            changed,
            meta_table: Contained::new(transaction.open_table(META)?),
            tables,
            sealed: Vec::new(),
        })
    }

    /// Sets or removes a row.
    pub(crate) fn set(&mut self, table: Table, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.changed.iter_mut().for_each(|changed| _ = changed.insert((table, key.into())));
        self.file.guard(|| self.set_unguarded(table, key, value))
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
        let bytes = &mut self.meta.table_bytes[table as usize];
        let old = match value {
            Some(value) => {
                *digest = digest.wrapping_add(row::seal(key, value, &mut self.sealed));
                *bytes += row_bytes(key, value);
                self.meta.records += records_in(value)?;
                rows.insert(key, self.sealed.as_slice())?
            }
            None => rows.remove(key)?,
        };
        if let Some(old) = &old {
            let (value, checksum) = row::unseal(key, old.value())?;
            *digest = digest.wrapping_sub(checksum);
            *bytes = bytes.saturating_sub(row_bytes(key, value));
            self.meta.records = self.meta.records.saturating_sub(records_in(value)?);
        }
        Ok(())
    }

    /// Stores a directory row, or removes it if it has no live record.
    pub(crate) fn set_directory_row(&mut self, row: &DirectoryRow) -> Result<()> {
        let value = row.live().next().map(|_| row.encode());
        self.set(Table::Directory, &row.start.to_key(), value.as_deref())
    }

    /// Lists an archive file, or takes it off the list.
    pub(crate) fn set_file(&mut self, number: FileNumber, info: Option<&FileInfo>) -> Result<()> {
        self.set(Table::Files, &number.to_key(), info.map(codec::encode).as_deref())
    }

    pub(super) fn finish(mut self) -> Result<(), Fault> {
        self.meta.commit += 1;
        row::seal(&0u128.to_be_bytes(), &codec::encode(self.meta), &mut self.sealed);
        self.meta_table.insert(0, self.sealed.as_slice())?;
        Ok(())
    }
}
