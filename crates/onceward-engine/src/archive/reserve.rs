//! A file of nothing, whose blocks go to the archive when the disk is full.

use std::sync::atomic::{AtomicBool, Ordering};

use onceward_core::{Error, ErrorKind, Result};

use crate::fs::NamedFile;
use crate::telemetry;

/// Small, so that little is on offer to other processes at a time.
const STEP_BYTES: u64 = 256 << 10;

pub(crate) struct Reserve {
    file: Option<NamedFile>,
    target_bytes: u64,
    low: AtomicBool,
}

impl Reserve {
    pub(crate) fn new(file: NamedFile, target_bytes: u64) -> Self {
        Self { file: Some(file), target_bytes, low: AtomicBool::new(false) }
    }

    pub(crate) fn none() -> Self {
        Self { file: None, target_bytes: 0, low: AtomicBool::new(false) }
    }

    /// Gives a step of space back to the file system, if any is left.
    pub(super) fn draw(&self) -> Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        self.set_low(true);
        let size = file.size()?;
        file.resize(size.saturating_sub(STEP_BYTES))?;
        Ok(size > 0)
    }

    /// Takes back what it can. Pages that sweeps freed inside the archive are invisible to the
    /// file system, so `reusable_bytes` of them count as reserve, less a margin for fragmentation.
    pub(crate) fn refill(&self, reusable_bytes: u64) -> Result<()> {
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
        self.set_low(size + reusable_bytes / 4 * 3 < self.target_bytes);
        Ok(())
    }

    fn set_low(&self, low: bool) {
        if !self.low.swap(low, Ordering::Relaxed) && low {
            telemetry::disk_full();
        }
    }

    /// Refuses new claims while admitted ones could not count on the reserve.
    pub(crate) fn admit(&self) -> Result<()> {
        match &self.file {
            Some(file) if self.low.load(Ordering::Relaxed) => {
                let directory = file.path().parent().unwrap_or(file.path());
                let message = format!(
                    "the disk of {directory:?} is full: free some space, or let records expire"
                );
                Err(Error::new(ErrorKind::StorageFull, message))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn allocated(&self) -> Result<u64> {
        self.file.as_ref().map_or(Ok(0), NamedFile::allocated)
    }
}
