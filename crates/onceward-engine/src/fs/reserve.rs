//! A file with no data, whose blocks are given up when the disk is full.
//!
//! The journal takes a write only if the reserve could pay for its checkpoint. So the reserve grows
//! beyond its usual size while large writes need that.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use onceward_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::{NamedFile, SECTOR_BYTES};
use crate::base::telemetry;

/// Small, so that other processes can take little of what is given up.
const STEP_BYTES: u64 = 256 << 10;

/// The default has no file, and is for stores that are still being written.
#[derive(Default)]
pub(crate) struct Reserve {
    file: Option<NamedFile>,
    usual_bytes: u64,
    /// The file's length.
    bytes: AtomicU64,
    resizing: Mutex<()>,
}

impl Reserve {
    pub(crate) fn new(file: NamedFile, usual_bytes: u64) -> Result<Self> {
        // Where space is taken by writing zeros, a power cut can leave the length without the blocks.
        if file.allocated()? < file.size()? {
            file.resize(0)?;
        }
        let bytes = file.size()?.into();
        Ok(Self { file: Some(file), usual_bytes, bytes, resizing: Mutex::default() })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(SeqCst)
    }

    #[inline]
    pub(crate) fn usual_bytes(&self) -> u64 {
        self.usual_bytes
    }

    /// Repeats a write that found the disk full, for as long as the reserve can make room.
    pub(crate) fn cover<T>(&self, write: impl Fn() -> Result<T>) -> Result<T> {
        // Held through the retries, so that no other thread takes the freed blocks back meanwhile.
        let mut turn = None;
        loop {
            match write() {
                Err(error) if error.kind() == ErrorKind::StorageFull => {
                    turn.get_or_insert_with(|| self.resizing.lock());
                    if !self.give_up_step()? {
                        return Err(error);
                    }
                }
                result => return result,
            }
        }
    }

    fn give_up_step(&self) -> Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        // What a write leaves of a step may go to another process, so the last of the reserve goes in smaller ones.
        let before = self.bytes();
        let after = before.saturating_sub((before / 16).clamp(SECTOR_BYTES, STEP_BYTES));
        self.bytes.store(after, SeqCst);
        file.resize(after)?;
        if (after + 1..=before).contains(&self.usual_bytes) {
            telemetry::disk_full();
        }
        Ok(before > 0)
    }

    /// Takes back as much of its usual size as the disk has free.
    pub(crate) fn refill(&self) -> Result<()> {
        let _turn = self.resizing.lock();
        self.extend(self.usual_bytes).map(|reached| self.bytes.store(reached, SeqCst))
    }

    /// Has at least this many bytes afterwards, or says that the disk lacks them and takes none.
    pub(crate) fn grow_to(&self, wanted_bytes: u64) -> Result<bool> {
        let (Some(file), _turn) = (&self.file, self.resizing.lock()) else { return Ok(true) };
        if self.bytes() >= wanted_bytes {
            return Ok(true);
        }
        // A quarter more, so that a backlog which keeps growing needs few of these calls.
        let reached = self.extend(wanted_bytes + wanted_bytes / 4)?;
        if reached < wanted_bytes {
            return file.resize(self.bytes()).and(Ok(false));
        }
        self.bytes.store(reached, SeqCst);
        Ok(true)
    }

    /// Returns the length that the file has reached.
    fn extend(&self, wanted_bytes: u64) -> Result<u64> {
        let mut bytes = self.bytes();
        while let Some(file) = self.file.as_ref().filter(|_| bytes < wanted_bytes) {
            let step = STEP_BYTES.min(wanted_bytes - bytes);
            match file.allocate(bytes, step) {
                Ok(()) => bytes += step,
                Err(error) if error.kind() == ErrorKind::StorageFull => {
                    // The failed call may have taken some blocks, which count.
                    return file.size();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(bytes)
    }

    /// Gives back what it has beyond its usual size and `needed_bytes`.
    pub(crate) fn trim(&self, needed_bytes: impl FnOnce() -> u64) -> Result<()> {
        let (Some(file), _turn) = (&self.file, self.resizing.lock()) else { return Ok(()) };
        let before = self.bytes();
        if before <= self.usual_bytes {
            return Ok(());
        }
        // The count falls first, so a write that is admitted after the question needs no more.
        self.bytes.store(self.usual_bytes, SeqCst);
        let after = needed_bytes().clamp(self.usual_bytes, before);
        self.bytes.store(after, SeqCst);
        if after < before { file.resize(after) } else { Ok(()) }
    }

    /// Refuses new work unless the reserve is whole.
    #[inline]
    pub(crate) fn admit(&self) -> Result<()> {
        if self.bytes() >= self.usual_bytes { Ok(()) } else { Err(self.refusal()) }
    }

    #[cold]
    pub(crate) fn refusal(&self) -> Error {
        let directory = self.file.as_ref().and_then(|file| file.path().parent());
        let directory = directory.unwrap_or(Path::new(""));
        let message =
            format!("the disk of {directory:?} is full: free some space, or let records expire");
        Error::new(ErrorKind::StorageFull, message)
    }

    pub(crate) fn allocated(&self) -> Result<u64> {
        self.file.as_ref().map_or(Ok(0), NamedFile::allocated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::MemoryDirectory;

    #[test]
    fn one_small_write_leaves_most_of_a_low_reserve() {
        let file = NamedFile::open(&MemoryDirectory::default(), "reserve").unwrap();
        let reserve = Reserve::new(file, STEP_BYTES).unwrap();
        reserve.refill().unwrap();
        let write = || if reserve.admit().is_ok() { Err(reserve.refusal()) } else { Ok(()) };
        reserve.cover(write).unwrap();
        assert_eq!(reserve.bytes(), STEP_BYTES / 16 * 15);
    }
}
