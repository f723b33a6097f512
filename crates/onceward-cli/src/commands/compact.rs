//! `compact`: rewrites a store in its own directory, with only what is live.

use std::io;

use onceward_engine::Config;
use onceward_engine::fs::Directory;
use serde_json::json;

use crate::failure::{Exit, Result};
use crate::location::Location;
use crate::target::{Access, Target, files_to_write};
use crate::terminal::{Progress, Terminal};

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
    if let Some(name) = names.iter().find(|name| onceward_engine::is_foreign(name)) {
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
    terminal.show(vec![
        ("records", json!(compacted.records)),
        ("bytes_before", json!(compacted.bytes_before)),
        ("bytes_after", json!(compacted.bytes_after)),
    ])
}
