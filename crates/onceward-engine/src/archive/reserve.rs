//! A file of nothing, whose blocks go to the archive when the disk is full.

use std::sync::atomic::{AtomicU64, Ordering};

use onceward_core::{Error, ErrorKind, Result};

use crate::fs::NamedFile;
use crate::telemetry;

/// Small, so that little is on offer to other processes at a time.
const STEP_BYTES: u64 = 256 << 10;

const UNLIMITED: u64 = u64::MAX;

/// The archive's free pages, by whether the file system has given them blocks.
#[derive(Clone, Copy)]
pub(crate) struct FreePages {
    /// Freed by sweeps. The file system cannot see that.
    pub(crate) reusable_bytes: u64,
    /// Never written. redb grows its file ahead of need, and may take these first.
    pub(crate) hole_bytes: u64,
}

pub(crate) struct Reserve {
    file: Option<NamedFile>,
    target_bytes: u64,
    /// New claims are taken while less than this waits in the journal.
    covered_bytes: AtomicU64,
}

impl Reserve {
    pub(crate) fn new(file: NamedFile, target_bytes: u64) -> Self {
        Self { file: Some(file), target_bytes, covered_bytes: UNLIMITED.into() }
    }

    pub(crate) fn none() -> Self {
        Self { file: None, target_bytes: 0, covered_bytes: UNLIMITED.into() }
    }

    /// Gives a step of space back to the file system, if any is left.
    pub(super) fn draw(&self) -> Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        self.cover(0);
        let size = file.size()?;
        file.resize(size.saturating_sub(STEP_BYTES))?;
        Ok(size > 0)
    }

    /// Takes back what it can, and decides how far free pages make up for the rest.
    pub(crate) fn refill(&self, free: FreePages) -> Result<()> {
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
        // A quarter of the reusable pages may be too fragmented to use.
        self.cover(if size + free.reusable_bytes / 4 * 3 < self.target_bytes {
            0
        } else if size >= self.target_bytes.min(free.hole_bytes) {
            UNLIMITED
        } else {
            // Each write may fall into a hole. A quarter is kept for the results of open claims.
            size.saturating_sub(self.target_bytes / 4)
        });
        Ok(())
    }

    fn cover(&self, bytes: u64) {
        if self.covered_bytes.swap(bytes, Ordering::Relaxed) > 0 && bytes == 0 {
            telemetry::disk_full();
        }
    }

    /// Refuses new claims while admitted ones could not count on the reserve.
    pub(crate) fn admit(&self, journal_bytes: impl FnOnce() -> u64) -> Result<()> {
        let covered_bytes = self.covered_bytes.load(Ordering::Relaxed);
        match &self.file {
            Some(file) if covered_bytes != UNLIMITED && journal_bytes() >= covered_bytes => {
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
