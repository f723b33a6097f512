//! Moving a store from format 1. One of format 2 needs only a new number in its headers, which
//! opening writes before any record.
//!
//! The new files are written beside the old ones, which are only read. Then one write of the
//! journal's header switches the store over. Before that write it is a whole store of format 1,
//! and after it a whole one of this format, whose opening frees the old records' space.

use std::time::{Duration, Instant};

use onceward_core::error::reworded;
use onceward_core::{Error, ErrorKind, Result};

use super::create::new_meta;
use super::layout::{self, FORMAT_1_ARCHIVE, RESERVE};
use super::{Loader, check_same_moment};
use crate::base::config::Config;
use crate::base::fault::damaged;
use crate::base::telemetry;
use crate::catalog::{CATALOG, Catalog, NEW_CATALOG, Snapshot, Storage, Table, v1};
use crate::format::group::Ring;
use crate::format::header::{FORMAT_1_MAGIC, Header};
use crate::fs::{Directory, MemoryDirectory, NamedFile, Reserve};
use crate::journal::{CatalogSize, Cost, JournalFile, RingImage};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn migrate(
    directory: &dyn Directory,
    config: &Config,
    journal: &JournalFile,
    header: &Header<Ring>,
) -> Result<()> {
    // redb writes to a file that it opens, so it gets one whose changes stay in memory.
    let untouched = MemoryDirectory::over_shared(directory.share());
    let storage = Storage::open(
        NamedFile::open_existing(&untouched, FORMAT_1_ARCHIVE)?,
        FORMAT_1_MAGIC,
        Default::default(),
    )?;
    let old = Catalog::open(storage, config)?;
    let snapshot = old.snapshot()?;
    let old_meta: v1::Meta = snapshot.meta()?;
    check_same_moment(&journal.file, header, &old, old_meta.commit)?;
    let entries = RingImage::read(&journal.file, old_meta.ring)?.replay(old_meta.cut)?;

    layout::remove_leftovers(directory, |_| false)?;
    let needed_bytes = old_meta.stored_bytes / 8 * 9 + old_meta.ring.capacity;
    let write_new_files = || {
        if directory.free_bytes().is_some_and(|free_bytes| free_bytes < needed_bytes) {
            return Err(Error::new(ErrorKind::StorageFull, "the disk has less"));
        }
        let mut meta =
            new_meta(config, old_meta.hash_seed, old_meta.time.max(config.clock.wall()))?;
        meta.ring.capacity = old_meta.ring.capacity;
        let mut loader = Loader::new(directory, NEW_CATALOG, header.store, meta, config)?;
        loader.has_format_1_rows = true;
        entries.into_iter().for_each(|entry| loader.add_newer(entry));
        copy(&old, &snapshot, &old_meta, &mut loader)?;
        let meta = loader.finish(Some(header.sequence + 1))?;
        // The opening that follows the switch must not fail for lack of room.
        let file_bytes = NamedFile::open_existing(directory, NEW_CATALOG)?.allocated()?;
        let reserve = Reserve::new(NamedFile::open(directory, RESERVE)?, 0)?;
        if !reserve
            .grow_to(Cost::default().disk_bytes(CatalogSize { file_bytes, claims_bytes: 0 }))?
        {
            return Err(reserve.refusal());
        }
        layout::rename(directory, NEW_CATALOG, CATALOG).and(Ok(meta))
    };
    let meta = write_new_files().map_err(|error| {
        let _ = layout::remove_leftovers(directory, |_| false);
        explain(error, directory, needed_bytes)
    })?;
    journal.write_header(meta.commit, meta.ring)?;
    journal.file.sync()?;
    telemetry::migrated();
    Ok(())
}

fn copy(old: &Catalog, snapshot: &Snapshot, meta: &v1::Meta, loader: &mut Loader) -> Result<()> {
    let mut blocks = Vec::new();
    if v1::list_blocks(snapshot, false, |block| blocks.push(block))? != meta.directory_digest {
        return Err(damaged(&old.path(), "its directory is incomplete"));
    }
    let (mut records_done, mut next_report) = (0, Instant::now());
    for block in blocks {
        if Instant::now() >= next_report {
            telemetry::migrating(records_done, meta.records);
            next_report = Instant::now() + PROGRESS_INTERVAL;
        }
        // Damage to a block that has expired harms nobody.
        if block.expires_at() > loader.meta.time {
            for record in v1::read_block(snapshot, block)? {
                records_done += 1;
                loader.add_record(record)?;
            }
        }
    }
    snapshot.each(Table::Rows, &meta.digests(), |key, value| loader.add_row(key, value))
}

fn explain(error: Error, directory: &dyn Directory, needed_bytes: u64) -> Error {
    let remedy = match error.kind() {
        ErrorKind::StorageFull => {
            format!(" It needs about {} MB of free space.", needed_bytes.div_ceil(1_000_000))
        }
        ErrorKind::Damaged => " `onceward salvage` can copy what is readable.".into(),
        _ => String::new(),
    };
    let message = format!(
        "the store at {:?} cannot be migrated from format 1, and is unchanged.{remedy} The cause: {error}",
        directory.path()
    );
    reworded(error, message)
}
