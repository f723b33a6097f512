//! Creating a store, empty or as a copy. It has no file named `journal` until it is complete.

use onceward_core::{Result, Timestamp};

use super::Loader;
use super::layout::{self, CREATING, FORMAT_1_ARCHIVE, FORMAT_1_UNFINISHED, JOURNAL, UNFINISHED};
use crate::base::config::Config;
use crate::catalog::CATALOG;
use crate::format::FORMAT_VERSION;
use crate::format::frame::FileNumber;
use crate::format::group::{Position, Ring};
use crate::format::hash::HashSeed;
use crate::format::header::{self, FORMAT_1_MAGIC, HEADERS_BYTES, StoreId};
use crate::format::meta::Meta;
use crate::fs::{Directory, NamedFile, SECTOR_BYTES, in_directory};
use crate::journal::JournalFile;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// If it is cut off, the next opening starts again.
    EmptyStore,
    /// If it is cut off, every opening refuses it.
    Copy,
}

pub(crate) fn new_hash_seed(config: &Config) -> Result<HashSeed> {
    Ok(HashSeed(config.random("hash key 0")?, config.random("hash key 1")?))
}

/// The meta row of a catalog with nothing in it.
pub(crate) fn new_meta(config: &Config, hash_seed: HashSeed, time: Timestamp) -> Result<Meta> {
    Ok(Meta {
        hash_seed,
        commit: 0,
        ring: Ring {
            salt: config.random("first salt")?,
            capacity: config.journal_bytes.next_multiple_of(SECTOR_BYTES),
        },
        cut: Position::default(),
        time,
        next_file: FileNumber(config.random("first file")? >> 1),
        records: 0,
        digests: [0; 4],
        flags: Default::default(),
        table_bytes: [0; 4],
    })
}

/// `fill` adds the store's contents. The caller holds the directory's lock.
pub(crate) fn create(
    directory: &dyn Directory,
    config: &Config,
    purpose: Purpose,
    meta: Meta,
    fill: impl FnOnce(&mut Loader) -> Result<()>,
) -> Result<()> {
    let first_name = if purpose == Purpose::Copy { UNFINISHED } else { CREATING };
    let store = StoreId(config.random("store id")?);
    let journal = JournalFile { file: NamedFile::open(directory, first_name)?, store };
    layout::sync_names(directory)?;
    layout::remove_leftovers(directory, |_| false)?;
    for name in layout::names(directory)? {
        if [CREATING, FORMAT_1_UNFINISHED].contains(&name.as_str()) && name != first_name {
            in_directory(directory, "remove a file from", directory.remove(&name))?;
        }
    }

    let mut loader = Loader::new(directory, CATALOG, store, meta, config)?;
    fill(&mut loader)?;
    let meta = loader.finish(None)?;
    shut_out_format_1(directory, store)?;
    journal.file.resize(0)?;
    // Both copies, so that neither needs disk space later.
    journal.write_header(meta.commit - 1, meta.ring)?;
    journal.write_header(meta.commit, meta.ring)?;
    journal.zero(0..meta.ring.capacity)?;
    layout::sync_names(directory)?;
    in_directory(directory, "sync", directory.sync_ancestors())?;
    layout::rename(directory, first_name, JOURNAL)
}

/// Leaves only a header of this format in the file that format 1 kept its records in. Format 1
/// needs a file of that name to say that the store is newer, and not that it is damaged.
pub(super) fn shut_out_format_1(directory: &dyn Directory, store: StoreId) -> Result<()> {
    let file = NamedFile::open(directory, FORMAT_1_ARCHIVE)?;
    let headers = [0, 1]
        .map(|sequence| {
            header::encode((FORMAT_1_MAGIC, FORMAT_VERSION), store, sequence, &[0u8; 0].as_slice())
                .0
        })
        .concat();
    if file.size()? == HEADERS_BYTES && file.read(0, HEADERS_BYTES)? == headers {
        return Ok(());
    }
    file.resize(0)?;
    file.write_at(&headers, 0)?;
    file.sync()
}
