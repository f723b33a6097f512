//! Copying what is readable out of a damaged store, of either format.

mod records;
mod source;

use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result};
use source::Source;

use super::Progress;
use crate::base::config::Config;
use crate::catalog::Table;
use crate::fs::{Directory, MemoryDirectory, in_directory};
use crate::open::layout::{self, Contents};
use crate::open::{self, Purpose};

/// What a salvage saved and what it could not.
#[derive(Clone, Debug, Default)]
pub struct Salvaged {
    /// Records copied.
    pub records: u64,
    /// Rows of the callers' tables copied.
    pub rows: u64,
    /// Archived records known to be lost.
    pub lost_records: u64,
    /// Each loss, in words. Empty if nothing is known to be lost.
    pub losses: Vec<String>,
}

impl Salvaged {
    /// Notes damage as a loss. Any other error is not the store's fault, and ends the salvage.
    fn unless_lost<T>(&mut self, what: &str, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Io) => {
                self.losses.push(format!("{what}: {error}"));
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

/// Copies every readable record and row of `source` into a new store with the given settings.
/// `source` is only read.
pub fn salvage(
    source: impl Directory,
    destination: &dyn Directory,
    config: Config,
    progress: &Progress,
) -> Result<Salvaged> {
    let _source_lock = layout::lock(&source, Duration::ZERO)?;
    let (directory, mut report) = (MemoryDirectory::over(source), Salvaged::default());
    if matches!(layout::contents(&directory), Ok(Contents::UnfinishedCopy)) {
        return Err(layout::unfinished_copy(&directory));
    }
    let (mut source, entries) = Source::open(&directory, &mut report)?;

    in_directory(destination, "create", destination.create())?;
    let _lock = layout::lock(destination, Duration::ZERO)?;
    if layout::contents(destination)? == Contents::Store {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format!("{:?} already holds a store", destination.path()),
        ));
    }
    let time = source.meta.map(|meta| meta.time).unwrap_or_default();
    let mut meta = open::new_meta(&config, open::new_hash_seed(&config)?, time)?;
    meta.flags.encrypts = source.meta.is_some_and(|meta| meta.flags.encrypts);
    open::create(destination, &config, Purpose::Copy, meta, |loader| {
        loader.has_format_1_rows = source.is_format_1;
        entries.into_iter().for_each(|entry| loader.add_newer(entry));
        records::copy(&mut source, loader, &mut report, progress)?;
        source.each_intact(
            Table::Rows,
            "rows of the callers' tables",
            &mut report,
            |key, value| loader.add_row(key, value),
        )?;
        loader.flush()?;

        let copy = loader.catalog.snapshot()?;
        report.records = loader.meta.records;
        for (table, count) in
            [(Table::Claims, &mut report.records), (Table::Rows, &mut report.rows)]
        {
            copy.each(table, &loader.meta.digests, |_, _| {
                *count += 1;
                Ok(())
            })?;
        }
        Ok(())
    })?;
    Ok(report)
}
