//! The file whose lock shows that a process lives. Its text is for the operator.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use onceward_core::error::with_source;
use onceward_core::{Error, ErrorKind, ProcessId, Result, random_u64};
use onceward_engine::fs::OsDirectory;
use onceward_engine::processes;

use super::socket::give_to_the_stores_user;

/// While this lives, no host ends the process's claims.
pub(super) struct Presence {
    pub(super) process: ProcessId,
    path: PathBuf,
    file: File,
}

impl Presence {
    pub(super) fn create(directory: &Path) -> Result<Self> {
        loop {
            let process = ProcessId(random_u64()?);
            let path = directory.join(processes::file_name(process));
            // Until it is locked, a host may take the file for a dead process's, and remove it.
            match Self::lock_new_file(process, path.clone()) {
                Ok(Some(presence)) if presence.is_in_place() => return Ok(presence),
                Ok(_) => {}
                Err(error) => {
                    let message = format!("cannot create {path:?}: {error}");
                    return Err(with_source(Error::new(ErrorKind::Io, message), error));
                }
            }
        }
    }

    fn lock_new_file(process: ProcessId, path: PathBuf) -> io::Result<Option<Self>> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
        let mut presence = Self { process, path, file };
        match presence.file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        if presence.is_in_place() {
            give_to_the_stores_user(&presence.path)?;
        }
        let program = std::env::current_exe().unwrap_or_default();
        let program = program.file_name().unwrap_or_default().display();
        // A full disk must not keep the process out.
        let _ = write!(presence.file, "{} {program}", std::process::id());
        Ok(Some(presence))
    }

    /// Whether a host can still find the file. If not, the directory was removed or replaced.
    pub(super) fn is_in_place(&self) -> bool {
        match (fs::metadata(&self.path), self.file.metadata()) {
            (Ok(named), Ok(own)) => named.ino() == own.ino(),
            (Err(error), _) | (_, Err(error)) => error.kind() != io::ErrorKind::NotFound,
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Says whether the process is known to be dead, and then removes its file.
pub(super) fn remove_if_dead(directory: &Path, process: ProcessId) -> bool {
    let path = directory.join(processes::file_name(process));
    match File::open(&path) {
        // The lock is held until the file is gone, so that a new process cannot lock it in between.
        Ok(file) => file.try_lock_shared().map(|()| fs::remove_file(&path)).is_ok(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}

/// A process that has a store open with `multi_process`.
#[derive(Debug)]
pub struct ProcessInfo {
    /// What its tokens start with.
    pub id: ProcessId,
    /// Its number in its own container.
    pub pid: Option<u32>,
    /// The name of its program.
    pub program: String,
}

/// The processes that share the store in `directory`.
pub fn live_processes(directory: &Path) -> Result<Vec<ProcessInfo>> {
    let describe = |id| {
        let text = fs::read_to_string(directory.join(processes::file_name(id))).unwrap_or_default();
        let (pid, program) = text.split_once(' ').unwrap_or_default();
        ProcessInfo { id, pid: pid.parse().ok(), program: program.into() }
    };
    Ok(processes::live(&OsDirectory::read_only(directory))?.into_iter().map(describe).collect())
}
