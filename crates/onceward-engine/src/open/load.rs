//! Writing a new catalog and its archive from a stream of records and rows.

use std::collections::BTreeMap;

use onceward_core::{Blob, Record, RecordId, Result, RowValue, Write, codec};

use crate::archive::{Appender, Archive, NewRecord};
use crate::base::config::Config;
use crate::catalog::{Catalog, Storage, Table};
use crate::format::directory::Kind;
use crate::format::entry::Entry;
use crate::format::header::StoreId;
use crate::format::meta::Meta;
use crate::fs::{Directory, NamedFile};

/// What a record or a row takes in memory, beyond its own bytes.
const ITEM_OVERHEAD_BYTES: u64 = 256;

pub(crate) struct Loader {
    pub(crate) catalog: Catalog,
    pub(crate) meta: Meta,
    /// Format 1 stored each row's value as it was, also one that would now pass for ciphertext.
    pub(crate) has_format_1_rows: bool,
    archive: Archive,
    appender: Appender,
    /// Writes that are newer than anything that is added for the same key or row.
    newer_records: BTreeMap<RecordId, Option<Record>>,
    newer_rows: BTreeMap<Blob, Option<Blob>>,
    records: Vec<Record>,
    rows: Vec<(Blob, Blob)>,
    batch_bytes: u64,
}

impl Loader {
    /// Records that have expired by the time in `meta` are left out.
    pub(crate) fn new(
        directory: &dyn Directory,
        catalog_name: &str,
        store: StoreId,
        meta: Meta,
        config: &Config,
    ) -> Result<Self> {
        Ok(Self {
            catalog: Catalog::open(
                Storage::create(NamedFile::open(directory, catalog_name)?, store)?,
                config,
            )?,
            meta,
            has_format_1_rows: false,
            archive: Archive::new(directory.share(), Default::default()),
            appender: Appender::new(meta.next_file, config.file_bytes_max),
            newer_records: BTreeMap::new(),
            newer_rows: BTreeMap::new(),
            records: Vec::new(),
            rows: Vec::new(),
            batch_bytes: 0,
        })
    }

    /// Takes a journal entry, which wins over whatever is added for its key and rows.
    pub(crate) fn add_newer(&mut self, entry: Entry) {
        self.meta.time = self.meta.time.max(entry.at);
        let write = entry.subject.map(Write::from);
        self.newer_records.extend(write.map(|write| (write.id().clone(), write.record().cloned())));
        self.newer_rows.extend(entry.rows.into_iter().map(|row| (row.key, row.value)));
    }

    pub(crate) fn add_record(&mut self, record: Record) -> Result<()> {
        let has_expired = !record.is_open() && record.expires_at() <= self.meta.time;
        if has_expired || self.newer_records.contains_key(&record.id) {
            return Ok(());
        }
        let bytes = record.usage().bytes;
        self.records.push(record);
        self.grow_batch(bytes)
    }

    pub(crate) fn add_row(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if self.newer_rows.contains_key(key) {
            return Ok(());
        }
        let stored = if self.has_format_1_rows { &RowValue::plain(value).encode() } else { value };
        self.rows.push((key.into(), stored.into()));
        self.grow_batch((key.len() + value.len()) as u64)
    }

    fn grow_batch(&mut self, bytes: u64) -> Result<()> {
        self.batch_bytes += bytes + ITEM_OVERHEAD_BYTES;
        if self.batch_bytes < self.meta.ring.capacity / 2 { Ok(()) } else { self.commit_batch() }
    }

    fn commit_batch(&mut self) -> Result<()> {
        self.records.sort_by_key(Record::expires_at);
        let encoded: Vec<_> = self.records.iter().map(codec::encode).collect();
        let (claims, others): (Vec<_>, Vec<_>) =
            self.records.iter().zip(&encoded).partition(|(record, _)| record.is_open());
        let hasher = self.meta.hash_seed.hasher(u64::MAX);
        let new_records = others.into_iter().map(|(record, encoded)| NewRecord {
            encoded,
            hash: hasher.hash(record.id.as_bytes()),
            kind: Kind::of(Some(record)),
            expires_at: record.expires_at(),
            usage_bytes: record.usage().bytes as u32,
        });
        let appended = self.appender.append(
            &self.archive,
            &new_records.collect::<Vec<_>>(),
            self.meta.time,
        )?;
        self.meta.next_file = self.appender.next_file;
        self.catalog.commit(&mut self.meta, |update| {
            appended
                .files
                .iter()
                .try_for_each(|(&file, info)| update.set_file(file, Some(info)))?;
            appended.rows.iter().try_for_each(|row| update.set_directory_row(row))?;
            for (claim, encoded) in claims {
                update.set(Table::Claims, claim.id.as_bytes(), Some(encoded))?;
            }
            self.rows
                .drain(..)
                .try_for_each(|(key, value)| update.set(Table::Rows, &key, Some(&value)))
        })?;
        self.records.clear();
        self.batch_bytes = 0;
        Ok(())
    }

    /// Commits all that it was given.
    pub(crate) fn flush(&mut self) -> Result<()> {
        for record in std::mem::take(&mut self.newer_records).into_values().flatten() {
            self.add_record(record)?;
        }
        for (key, value) in std::mem::take(&mut self.newer_rows) {
            value.map_or(Ok(()), |value| self.add_row(&key, &value))?;
        }
        self.commit_batch()
    }

    /// Closes the catalog. Its last commit gets the number `commit`, if it must match a journal that exists.
    pub(crate) fn finish(mut self, commit: Option<u64>) -> Result<Meta> {
        self.flush()?;
        if let Some(commit) = commit {
            self.meta.commit = commit - 1;
            self.catalog.commit(&mut self.meta, |_| Ok(()))?;
        }
        Ok(self.meta)
    }
}
