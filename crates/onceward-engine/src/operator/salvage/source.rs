//! A damaged store's catalog and journal.

use onceward_core::{Error, Result};

use super::Salvaged;
use crate::base::config::Config;
use crate::catalog::{CATALOG, Catalog, Snapshot, Storage, Table, v1};
use crate::format::entry::Entry;
use crate::format::frame::FileNumber;
use crate::format::header::{CATALOG_MAGIC, FORMAT_1_MAGIC};
use crate::format::meta::Meta;
use crate::fs::{Directory, NamedFile};
use crate::journal::{JournalFile, RingImage};
use crate::open::layout::{self, FORMAT_1_ARCHIVE, JOURNAL};

pub(super) struct Source<'a> {
    pub(super) directory: &'a dyn Directory,
    pub(super) is_format_1: bool,
    pub(super) files: Vec<FileNumber>,
    pub(super) meta: Option<Meta>,
    /// Whether the catalog is an old copy, which does not know all the archive's records.
    pub(super) is_catalog_stale: bool,
    catalog: Option<Catalog>,
}

impl<'a> Source<'a> {
    /// Also returns the journal's readable entries that the catalog does not hold.
    pub(super) fn open(
        directory: &'a dyn Directory,
        report: &mut Salvaged,
    ) -> Result<(Self, Vec<Entry>)> {
        let names = layout::names(directory)?;
        if !names.iter().any(|name| layout::is_data(name)) {
            return Err(layout::no_store(directory));
        }
        let journal = NamedFile::open(directory, JOURNAL)?;
        let header =
            report.unless_lost("the journal's header", JournalFile::read_header(&journal))?;
        let files: Vec<_> = names.iter().filter_map(|name| FileNumber::from_name(name)).collect();
        let lacks_format_2 = files.is_empty() && !names.iter().any(|name| name == CATALOG);
        let is_format_1 = header.as_ref().map_or(lacks_format_2, |header| header.version == 1);
        let mut source = Self {
            directory,
            is_format_1,
            files,
            meta: None,
            is_catalog_stale: false,
            catalog: None,
        };
        let meta = source.read(|snapshot| {
            if is_format_1 { snapshot.meta().map(v1::Meta::upgraded) } else { snapshot.meta() }
        });
        source.meta = report.unless_lost("the catalog", meta)?;

        let store = source.catalog.as_ref().map(|catalog| catalog.storage().store);
        let (ring, cut) = match (source.meta, header) {
            (Some(_), Some(header)) if store != Some(header.store) => {
                report.losses.push("the journal is another store's: recent writes are lost".into());
                source.is_catalog_stale = true;
                return Ok((source, Vec::new()));
            }
            (Some(meta), Some(header)) if meta.commit < header.sequence => {
                report.losses.push(
                    "the catalog is older than the journal: writes between them may be lost".into(),
                );
                source.is_catalog_stale = true;
                (header.body, (header.body == meta.ring).then_some(meta.cut))
            }
            (Some(meta), header) => {
                if header.is_some_and(|header| meta.commit > header.sequence + 1) {
                    report.losses.push(
                        "the journal is older than the catalog: recent writes are lost".into(),
                    );
                }
                (meta.ring, Some(meta.cut))
            }
            (None, Some(header)) => (header.body, None),
            (None, None) => return Ok((source, Vec::new())),
        };
        let image = report.unless_lost("part of the journal", RingImage::read(&journal, ring))?;
        let (entries, missing_bytes) =
            image.unwrap_or_else(|| RingImage::read_what_is_left(&journal, ring)).salvage(cut);
        if missing_bytes > 0 {
            report.losses.push(format!("{missing_bytes} bytes of recent writes in the journal"));
        }
        Ok((source, entries))
    }

    /// Reads the catalog, which is opened again each time redb gives up on it.
    pub(super) fn read<T>(&mut self, read: impl FnOnce(&Snapshot) -> Result<T>) -> Result<T> {
        let catalog = match self.catalog.take().filter(|catalog| catalog.storage().check().is_ok())
        {
            Some(catalog) => catalog,
            None => {
                let (name, magic) = if self.is_format_1 {
                    (FORMAT_1_ARCHIVE, FORMAT_1_MAGIC)
                } else {
                    (CATALOG, CATALOG_MAGIC)
                };
                let storage = Storage::open(
                    NamedFile::open_existing(self.directory, name)?,
                    magic,
                    Default::default(),
                )?;
                Catalog::open(storage, &Config::default())?
            }
        };
        read(&self.catalog.insert(catalog).snapshot()?)
    }

    /// Fails unless the table has all its rows, and each is intact.
    pub(super) fn check(&mut self, table: Table) -> Result<()> {
        let digests = self.meta.map(|meta| meta.digests).unwrap_or_default();
        self.read(|snapshot| snapshot.each(table, &digests, |_, _| Ok(())))
    }

    /// Visits each intact row that can be reached from either end of the table, some perhaps twice.
    pub(super) fn each_intact(
        &mut self,
        table: Table,
        what: &str,
        report: &mut Salvaged,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        report.unless_lost(what, self.check(table))?;
        let mut visit_error = None::<Error>;
        for backward in [false, true] {
            let walked = self.read(|snapshot| {
                snapshot.each_intact(table, backward, |key, value| {
                    visit(key, value).inspect_err(|error| visit_error = Some(error.clone()))
                })
            });
            if walked.is_ok() || visit_error.is_some() {
                break;
            }
        }
        visit_error.map_or(Ok(()), Err)
    }
}
