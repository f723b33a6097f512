//! A file with no data, whose blocks are given up when the disk is full. Admitted claims can then
//! still be stored, and expiry can still commit.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use onceward_core::{Error, ErrorKind, Result};

use super::NamedFile;
use crate::base::telemetry;

/// Small, so that other processes can take little of what is given up.
const STEP_BYTES: u64 = 256 << 10;

/// The default has no file, and is for stores that are still being written.
#[derive(Default)]
pub(crate) struct Reserve {
    file: Option<NamedFile>,
    target_bytes: u64,
    is_short: AtomicBool,
}

impl Reserve {
    pub(crate) fn new(file: NamedFile, target_bytes: u64) -> Self {
        Self { file: Some(file), target_bytes, is_short: false.into() }
    }

    /// Repeats a write that found the disk full, for as long as the reserve can make room.
    pub(crate) fn cover<T>(&self, write: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            match write() {
                Err(error) if error.kind() == ErrorKind::StorageFull && self.give_up_step()? => {}
                result => return result,
            }
        }
    }

    fn give_up_step(&self) -> Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        self.set_short(true);
        let size = file.size()?;
        file.resize(size.saturating_sub(STEP_BYTES))?;
        Ok(size > 0)
    }

    /// Takes back as much as the disk has free.
    pub(crate) fn refill(&self) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let mut size = file.size()?;
        while size < self.target_bytes {
            let step = STEP_BYTES.min(self.target_bytes - size);
            match file.allocate(size, step) {
                Ok(()) => size += step,
                Err(error) if error.kind() == ErrorKind::StorageFull => break,
                Err(error) => return Err(error),
            }
        }
        self.set_short(size < self.target_bytes);
        Ok(())
    }

    fn set_short(&self, is_short: bool) {
        if !self.is_short.swap(is_short, Relaxed) && is_short {
            telemetry::disk_full();
        }
    }

    /// Refuses a new claim unless the reserve is whole.
    pub(crate) fn admit(&self) -> Result<()> {
        let Some(file) = self.file.as_ref().filter(|_| self.is_short.load(Relaxed)) else {
            return Ok(());
        };
        let directory = file.path().parent().unwrap_or(file.path());
        let message =
            format!("the disk of {directory:?} is full: free some space, or let records expire");
        Err(Error::new(ErrorKind::StorageFull, message))
    }

    pub(crate) fn allocated(&self) -> Result<u64> {
        self.file.as_ref().map_or(Ok(0), NamedFile::allocated)
    }
}
