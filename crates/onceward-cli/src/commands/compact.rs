//! `compact`: rewrites a store in its own directory, with only what is live.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use onceward_engine::Config;
use onceward_engine::fs::{Directory, OsDirectory};
use serde_json::json;

use crate::failure::{Exit, Failure, Result};
use crate::location::Location;
use crate::target::{Access, Target, files_to_write};
use crate::terminal::{Progress, Terminal, note};

pub(super) fn compact(location: &Location, terminal: &Terminal) -> Result<()> {
    let (dir, store) = (&*location.store, files_to_write(location));
    if store.try_lock().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        return Err(Exit::Locked.because("a service holds the store: stop it first"));
    }
    let names = store.list().unwrap_or_default();
    if !names.iter().any(|name| name == "journal") {
        // Opening says what is there in place of a store.
        Target::reach(&dir.to_owned().into(), Access::Read)?;
    }
    if let Some(name) =
        names.iter().find(|name| onceward_engine::is_foreign(name) && *name != "admin.sock")
    {
        return Err(Exit::Failed.because(format!(
            "{dir:?} holds other files, such as {name:?}, which may hold erased data: move them out first"
        )));
    }
    terminal.confirm(&format!("Replace {dir:?} with a compact copy of itself?"))?;
    let compacted = onceward_engine::compact(
        &store,
        Config::default(),
        &Progress::new("copying").for_engine(),
    )?;
    remove_format_1_copies(dir)
        .map_err(|error| Failure::of_file("remove old copies beside", dir, error))?;
    terminal.show(vec![
        ("records", json!(compacted.records)),
        ("bytes_before", json!(compacted.bytes_before)),
        ("bytes_after", json!(compacted.bytes_after)),
    ])
}

/// Format 1 compacted into a hidden directory beside the store, and left it there if it was killed.
fn remove_format_1_copies(dir: &Path) -> io::Result<()> {
    let Ok(neighbours) = fs::read_dir(dir.join("..")) else { return Ok(()) };
    for neighbour in neighbours {
        let (neighbour, prefix) = (neighbour?, b".onceward-compact");
        if !neighbour.file_name().as_encoded_bytes().starts_with(prefix) {
            continue;
        }
        // One that is in use is locked, except for a moment after it has changed.
        let is_old = neighbour
            .metadata()?
            .modified()?
            .elapsed()
            .is_ok_and(|age| age > Duration::from_secs(60));
        match OsDirectory::new(neighbour.path()).try_lock() {
            Ok(_lock) if is_old => fs::remove_dir_all(neighbour.path())?,
            _ => note(&format!(
                "{:?} may hold erased data, and may be in use: compact again later",
                neighbour.path()
            )),
        }
    }
    Ok(())
}
