//! The store's directory: locking it, and telling what it holds.
//!
//! | the directory has | verdict |
//! |---|---|
//! | `unfinished`, or format 1's `journal.new` | a backup or salvage that was cut off |
//! | `journal` | a store |
//! | `creating` | nothing: a creation was cut off, and no key was ever stored |
//! | other files of a store | damage |
//! | only files that are not ours | not a store |
//! | no files | nothing |

use std::io;
use std::time::{Duration, Instant};

use onceward_core::{Error, ErrorKind, Result};

use super::processes;
use crate::base::fault::damaged;
use crate::catalog::{CATALOG, NEW_CATALOG};
use crate::format::frame::FileNumber;
use crate::fs::{Directory, LOCK_FILE, Lock, in_directory};

pub(crate) const JOURNAL: &str = "journal";
pub(crate) const RESERVE: &str = "reserve";
/// The socket on which the holder of the lock serves other processes.
pub const SOCKET: &str = "admin.sock";
/// The redb file of format 1. Later formats keep only a header there, which format 1 refuses.
pub(crate) const FORMAT_1_ARCHIVE: &str = "archive";
/// The journal's names until a new store, or a copy of one, is complete.
pub(super) const CREATING: &str = "creating";
pub(super) const UNFINISHED: &str = "unfinished";
/// Format 1 had one name for both.
pub(super) const FORMAT_1_UNFINISHED: &str = "journal.new";

/// They hold no data. Systems put most of them in any directory, or in the root of a fresh volume.
const HARMLESS: [&str; 5] = ["lost+found", ".DS_Store", "desktop.ini", LOCK_FILE, SOCKET];
const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Store,
    UnfinishedCopy,
    Nothing,
}

pub(crate) fn no_store(directory: &dyn Directory) -> Error {
    Error::new(ErrorKind::NotAStore, format!("there is no store at {:?}", directory.path()))
}

pub(crate) fn unfinished_copy(directory: &dyn Directory) -> Error {
    let message = format!(
        "{:?} holds an unfinished backup or salvage, which lacks keys: take it again, or remove the directory",
        directory.path()
    );
    Error::new(ErrorKind::NotAStore, message)
}

/// Takes the directory's lock, or returns `None` if it is held.
pub(super) fn try_lock(directory: &dyn Directory) -> Result<Option<Lock>> {
    match directory.try_lock() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(no_store(directory)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => in_directory(directory, "lock", result).map(Some),
    }
}

/// Gets the store for this process alone. The lock is free between two hosts, and is not enough.
pub(crate) fn lock(directory: &dyn Directory, wait: Duration) -> Result<Lock> {
    let began = Instant::now();
    loop {
        if let Some(lock) = try_lock(directory)?
            && processes::live(directory)?.is_empty()
        {
            return Ok(lock);
        }
        if began.elapsed() >= wait {
            return Err(held(directory, directory.holder()));
        }
        std::thread::sleep(LOCK_RETRY);
    }
}

pub(super) fn held(directory: &dyn Directory, holder: Option<u32>) -> Error {
    let holder = holder.map_or("another process or handle".into(), |pid| format!("process {pid}"));
    Error::new(
        ErrorKind::Locked,
        format!("the store at {:?} is held by {holder}", directory.path()),
    )
}

pub(crate) fn names(directory: &dyn Directory) -> Result<Vec<String>> {
    in_directory(directory, "list", directory.list())
}

pub(crate) fn sync_names(directory: &dyn Directory) -> Result<()> {
    in_directory(directory, "sync", directory.sync())
}

/// Renames a file, durably.
pub(crate) fn rename(directory: &dyn Directory, from: &str, to: &str) -> Result<()> {
    in_directory(directory, "rename a file in", directory.rename(from, to))
        .and_then(|()| sync_names(directory))
}

pub(crate) fn is_data(name: &str) -> bool {
    [JOURNAL, CATALOG, RESERVE, FORMAT_1_ARCHIVE, NEW_CATALOG].contains(&name)
        || FileNumber::from_name(name).is_some()
}

/// Whether a file of this name belongs neither to a store nor to the system.
pub fn is_foreign(name: &str) -> bool {
    !is_data(name) && !HARMLESS.contains(&name) && processes::from_file_name(name).is_none()
}

pub(crate) fn contents(directory: &dyn Directory) -> Result<Contents> {
    let names = names(directory)?;
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if has(UNFINISHED) || has(FORMAT_1_UNFINISHED) && !has(JOURNAL) {
        return Ok(Contents::UnfinishedCopy);
    }
    if has(JOURNAL) {
        return Ok(Contents::Store);
    }
    if has(CREATING) {
        return Ok(Contents::Nothing);
    }
    if names.iter().any(|name| is_data(name)) {
        return Err(damaged(directory.path(), "the file \"journal\" is missing"));
    }
    let Some(name) = names.iter().find(|name| is_foreign(name)) else {
        return Ok(Contents::Nothing);
    };
    let message = format!(
        "{:?} holds other files, such as {name:?}; a store needs its own directory",
        directory.path()
    );
    Err(Error::new(ErrorKind::NotAStore, message))
}

/// Removes what a crash left: a new catalog, and archive files that the catalog does not name.
pub(crate) fn remove_leftovers(
    directory: &dyn Directory,
    is_named: impl Fn(FileNumber) -> bool,
) -> Result<()> {
    for name in names(directory)? {
        if name == NEW_CATALOG
            || FileNumber::from_name(&name).is_some_and(|number| !is_named(number))
        {
            in_directory(directory, "remove a file from", directory.remove(&name))?;
        }
    }
    Ok(())
}
