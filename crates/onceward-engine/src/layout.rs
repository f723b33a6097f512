//! The store's directory: locking it, telling what it holds, and creating a store in it.
//!
//! | `journal` | `journal.new` | `archive` | other files | verdict |
//! |---|---|---|---|---|
//! | yes | | yes | | a store |
//! | yes | | no | | damage |
//! | no | | | yes | not a store |
//! | no | yes | | no | a creation was cut short: start again |
//! | no | no | yes | no | damage |
//! | no | no | no | no | empty |

use std::io;
use std::time::{Duration, Instant};

use onceward_core::{Error, ErrorKind, Result};

use crate::archive::{Archive, Meta, Storage};
use crate::config::Config;
use crate::fault::{damaged, io_error};
use crate::fs::{Directory, Lock, NamedFile, SECTOR_BYTES};
use crate::journal::{JournalFile, Position, Ring};
use crate::shard::HashSeed;
use crate::slots::StoreId;

pub(crate) const JOURNAL: &str = "journal";
pub(crate) const ARCHIVE: &str = "archive";
pub(crate) const RESERVE: &str = "reserve";
const NEW_JOURNAL: &str = "journal.new";
pub(crate) const COPIED_JOURNAL: &str = "unfinished";
/// Systems put these in any directory, the root of a fresh volume above all.
const HARMLESS: [&str; 2] = ["lost+found", ".DS_Store"];
const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Store,
    Nothing,
}

pub(crate) fn in_directory<T>(
    directory: &dyn Directory,
    action: &str,
    result: io::Result<T>,
) -> Result<T> {
    result.map_err(|error| io_error(action, directory.path(), error))
}

pub(crate) fn no_store(directory: &dyn Directory) -> Error {
    Error::new(ErrorKind::NotAStore, format!("there is no store at {:?}", directory.path()))
}

pub(crate) fn lock(directory: &dyn Directory, wait: Duration) -> Result<Lock> {
    let began = Instant::now();
    loop {
        match directory.try_lock() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(no_store(directory));
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return in_directory(directory, "lock", result),
        }
        if began.elapsed() >= wait {
            let holder = directory
                .holder()
                .map_or("another process or handle".into(), |pid| format!("process {pid}"));
            let message = format!("the store at {:?} is held by {holder}", directory.path());
            return Err(Error::new(ErrorKind::Locked, message));
        }
        std::thread::sleep(LOCK_RETRY);
    }
}

pub(crate) fn contents(directory: &dyn Directory) -> Result<Contents> {
    let names = in_directory(directory, "list", directory.list())?;
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if has(COPIED_JOURNAL) {
        let message = format!("{:?} holds an unfinished backup or salvage", directory.path());
        return Err(Error::new(ErrorKind::NotAStore, message));
    }
    let ours = [JOURNAL, ARCHIVE, RESERVE, NEW_JOURNAL];
    let foreign = names
        .iter()
        .find(|name| !ours.contains(&name.as_str()) && !HARMLESS.contains(&name.as_str()));
    match (has(JOURNAL), has(ARCHIVE), foreign) {
        (true, true, _) => Ok(Contents::Store),
        (false, false, Some(name)) => {
            let message = format!(
                "{:?} holds other files, such as {name:?}; a store needs its own directory",
                directory.path()
            );
            Err(Error::new(ErrorKind::NotAStore, message))
        }
        (true, false, _) => Err(damaged(directory.path(), "the file \"archive\" is missing")),
        (false, true, _) if has(NEW_JOURNAL) => Ok(Contents::Nothing),
        (false, false, None) if !has(RESERVE) => Ok(Contents::Nothing),
        (false, ..) => Err(damaged(directory.path(), "the file \"journal\" is missing")),
    }
}

/// Creates a store. `fill` may commit contents before the store exists under its final names.
pub(crate) fn create(
    directory: &dyn Directory,
    config: &Config,
    hash_seed: HashSeed,
    fill: impl FnOnce(&Archive, &mut Meta) -> Result<()>,
) -> Result<()> {
    let sync_names = || in_directory(directory, "sync", directory.sync());
    let first_name =
        if config.opening == crate::Opening::Existing { COPIED_JOURNAL } else { NEW_JOURNAL };
    let store = StoreId(config.random("store id")?);
    let journal = JournalFile { file: NamedFile::open(directory, first_name)?, store };
    sync_names()?;

    let ring = Ring { salt: config.random("first salt")?, capacity: ring_capacity(config) };
    let archive = Archive::open(
        Storage::create(NamedFile::open(directory, ARCHIVE)?, store)?,
        config.cache_bytes,
        false,
    )?;
    let mut meta = Meta::empty(hash_seed, ring, config.clock.wall());
    fill(&archive, &mut meta)?;
    (meta.ring, meta.cut) = (ring, Position::default());
    archive.commit(&mut meta, |_| Ok(()))?;

    journal.file.resize(0)?;
    // Both slots, so that neither needs disk space later.
    journal.write_header(meta.checkpoint - 1, ring)?;
    journal.write_header(meta.checkpoint, ring)?;
    journal.grow(0, ring.capacity)?;
    sync_names()?;
    in_directory(directory, "rename a file in", directory.rename(first_name, JOURNAL))?;
    sync_names()
}

/// Creates and locks a directory that must not hold a store yet.
pub(crate) fn lock_empty(directory: &dyn Directory) -> Result<Lock> {
    in_directory(directory, "create", directory.create())?;
    let lock = lock(directory, Duration::ZERO)?;
    if contents(directory)? == Contents::Store {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format!("{:?} already holds a store", directory.path()),
        ));
    }
    Ok(lock)
}

pub(crate) fn ring_capacity(config: &Config) -> u64 {
    config.journal_bytes.next_multiple_of(SECTOR_BYTES)
}
