//! Which processes share a store.
//!
//! Each holds the lock of a file that is named by its id. The system frees that lock when the
//! process ends, and not before, so it needs no lease.

use std::collections::BTreeSet;

use onceward_core::{ProcessId, Result};

use crate::fs::{Directory, in_directory};

const PREFIX: &str = "process-";

/// The name of the file whose lock shows that this process lives.
pub fn file_name(process: ProcessId) -> String {
    format!("{PREFIX}{process}")
}

/// The process whose file has this name.
pub fn from_file_name(name: &str) -> Option<ProcessId> {
    u64::from_str_radix(name.strip_prefix(PREFIX)?, 16).ok().map(ProcessId)
}

/// The processes that have the store open with `multi_process`.
pub fn live(directory: &dyn Directory) -> Result<BTreeSet<ProcessId>> {
    let mut live = BTreeSet::new();
    for name in in_directory(directory, "list", directory.list())? {
        if let Some(process) = from_file_name(&name)
            && in_directory(directory, "test a lock in", directory.is_locked(&name))?
        {
            live.insert(process);
        }
    }
    Ok(live)
}
