//! Copying what is readable out of a damaged store.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward_core::{Blob, Error, ErrorKind, Record, RecordId, Result, Timestamp};

use super::Progress;
use super::backup::Filler;
use crate::archive::{Archive, BlockKey, Meta, Reserve, Snapshot, Storage};
use crate::config::Config;
use crate::fs::{Directory, MemoryDirectory, NamedFile};
use crate::journal::Entry;
use crate::journal::{Image, JournalFile};
use crate::layout::{self, ARCHIVE, JOURNAL, in_directory};
use crate::shard::{HashSeed, Shards};
use crate::slots::StoreId;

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

/// Copies every readable record and row of `source` into a new store. `source` is only read.
pub fn salvage(
    source: impl Directory,
    destination: &dyn Directory,
    progress: &Progress,
) -> Result<Salvaged> {
    let source = MemoryDirectory::over(source);
    let _source_lock = layout::lock(&source, Duration::ZERO)?;
    if !in_directory(&source, "list", source.list())?
        .iter()
        .any(|name| name == JOURNAL || name == ARCHIVE)
    {
        return Err(layout::no_store(&source));
    }
    let mut report = Salvaged::default();
    let mut wreck = Wreck { directory: &source, archive: None };
    let meta =
        report.unless_lost("the archive's meta row", wreck.read(|snapshot| snapshot.meta()))?;
    let store = wreck.archive.as_ref().map(|archive| archive.storage().store);
    let entries = read_journal(&source, store, meta, &mut report)?;

    let _lock = layout::lock_empty(destination)?;
    let config = Config { opening: crate::Opening::Existing, ..Config::default() };
    let hash_seed = HashSeed(config.random("hash key 0")?, config.random("hash key 1")?);
    let shards = Shards::new(hash_seed, &config, 0);
    layout::create(destination, &config, hash_seed, |archive, new_meta| {
        new_meta.time = entries
            .iter()
            .map(|entry| entry.at)
            .chain(meta.map(|meta| meta.time))
            .fold(Timestamp::default(), Timestamp::max);
        let mut copy =
            Copy { filler: Filler::new(archive, new_meta), shards: &shards, report: &mut report };
        copy.records(&mut wreck, &entries, meta, progress)?;
        copy.rows(&mut wreck, &entries)?;
        copy.filler.commit()
    })?;
    Ok(report)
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

fn read_journal(
    source: &dyn Directory,
    store: Option<StoreId>,
    meta: Option<Meta>,
    report: &mut Salvaged,
) -> Result<Vec<Entry>> {
    let file = NamedFile::open(source, JOURNAL)?;
    let header = report.unless_lost("the journal's header", JournalFile::read_header(&file))?;
    let (ring, cut) = match (meta, header) {
        (Some(_), Some(header)) if store != Some(header.store) => {
            report.losses.push("the journal is another store's: recent writes are lost".into());
            return Ok(Vec::new());
        }
        (Some(meta), Some(header)) if meta.checkpoint < header.sequence => {
            report
                .losses
                .push("the archive is older than the journal: writes between them are lost".into());
            (header.body, (header.body == meta.ring).then_some(meta.cut))
        }
        (Some(meta), Some(header)) if meta.checkpoint > header.sequence + 1 => {
            report.losses.push(
                "the journal is older than the archive: writes after its last checkpoint are lost"
                    .into(),
            );
            (meta.ring, Some(meta.cut))
        }
        (Some(meta), _) => (meta.ring, Some(meta.cut)),
        (None, Some(header)) => (header.body, None),
        (None, None) => return Ok(Vec::new()),
    };
    report.unless_lost("part of the journal", Image::read(&file, ring).map(drop))?;
    let (entries, missing_bytes) = Image::read_what_is_left(&file, ring).salvage(cut);
    if missing_bytes > 0 {
        report.losses.push(format!("{missing_bytes} bytes of recent writes in the journal"));
    }
    Ok(entries)
}

/// A damaged archive, which is opened again each time redb gives up on it.
struct Wreck<'a> {
    directory: &'a dyn Directory,
    archive: Option<Archive>,
}

impl Wreck<'_> {
    fn read<T>(&mut self, read: impl FnOnce(&Snapshot<'_>) -> Result<T>) -> Result<T> {
        let archive = match self.archive.take().filter(|archive| archive.storage().check().is_ok())
        {
            Some(archive) => archive,
            None => {
                let storage =
                    Storage::open(NamedFile::open(self.directory, ARCHIVE)?, Reserve::none())?;
                Archive::open(storage, Config::default().cache_bytes, false)?
            }
        };
        read(&self.archive.insert(archive).snapshot()?)
    }

    /// Every block that can be reached from either end of either table.
    fn block_keys(&mut self) -> BTreeSet<BlockKey> {
        let mut keys = BTreeSet::new();
        for listed in [true, false] {
            // The far end is only needed if the walk from the near one fails.
            let _ = [false, true].into_iter().any(|backward| {
                self.read(|snapshot| {
                    snapshot.reachable_blocks(listed, backward, |key| keys.extend([key]))
                })
                .is_ok()
            });
        }
        keys
    }
}

struct Copy<'a> {
    filler: Filler<'a>,
    shards: &'a Shards,
    report: &'a mut Salvaged,
}

impl Copy<'_> {
    fn record(&mut self, record: Record) -> Result<()> {
        self.report.records += 1;
        let hash = self.shards.hash(record.id.as_bytes());
        self.filler.add(record, hash)
    }

    fn records(
        &mut self,
        wreck: &mut Wreck<'_>,
        entries: &[Entry],
        meta: Option<Meta>,
        progress: &Progress,
    ) -> Result<()> {
        let newer: BTreeMap<&RecordId, Option<&Record>> =
            entries.iter().filter_map(|entry| Some((entry.id()?, entry.record()))).collect();
        let (total, mut read) = (meta.map_or(0, |meta| meta.records), 0);
        for key in wreck.block_keys() {
            let Ok(records) = wreck.read(|snapshot| snapshot.listed_block(key)?.records()) else {
                let summary =
                    wreck.read(|snapshot| snapshot.summary(key)).ok().flatten().unwrap_or_default();
                for (tenant, usage) in summary.tenants {
                    let tenant = RecordId::try_from(tenant)?;
                    self.report.losses.push(format!(
                        "{} records of tenant {:?}",
                        usage.keys,
                        tenant.tenant()
                    ));
                }
                continue;
            };
            read += records.len() as u64;
            records
                .into_iter()
                .filter(|record| !newer.contains_key(&record.id))
                .try_for_each(|record| self.record(record))?;
            progress(read, total);
        }
        self.report.lost_records = total.saturating_sub(read);
        if self.report.lost_records > 0 {
            self.report
                .losses
                .push(format!("{} of {total} archived records in all", self.report.lost_records));
        }
        newer.into_values().flatten().try_for_each(|record| self.record(record.clone()))
    }

    fn rows(&mut self, wreck: &mut Wreck<'_>, entries: &[Entry]) -> Result<()> {
        let mut newer: BTreeMap<&[u8], Option<&Blob>> = BTreeMap::new();
        for row in entries.iter().flat_map(|entry| &entry.rows) {
            newer.insert(&row.key, row.value.as_ref());
        }
        let (mut damaged_rows, mut write_error) = (0, None::<Error>);
        for backward in [false, true] {
            let walked = wreck.read(|snapshot| {
                snapshot.reachable_rows(backward, |row| match row {
                    Some((key, _)) if newer.contains_key(key) => Ok(()),
                    Some((key, value)) => {
                        self.row(key, value).inspect_err(|error| write_error = Some(error.clone()))
                    }
                    None => {
                        damaged_rows += 1;
                        Ok(())
                    }
                })
            });
            write_error.take().map_or(Ok(()), Err)?;
            if self.report.unless_lost("rows of the callers' tables", walked)?.is_some() {
                break;
            }
        }
        if damaged_rows > 0 {
            self.report.losses.push(format!("{damaged_rows} damaged rows of the callers' tables"));
        }
        newer
            .into_iter()
            .try_for_each(|(key, value)| value.map_or(Ok(()), |value| self.row(key, value)))
    }

    fn row(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.report.rows += 1;
        self.filler.add_row(key, value)
    }
}
