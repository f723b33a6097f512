//! Which directory rows exist, and when each expires.

use std::collections::{BTreeMap, BTreeSet};

use onceward_core::Timestamp;

use crate::format::directory::DirectoryRow;
use crate::format::frame::{FileNumber, Location};

#[derive(Default)]
pub(crate) struct Schedule {
    by_start: BTreeMap<Location, Timestamp>,
    by_expiry: BTreeSet<(Timestamp, Location)>,
    /// Files that may have lost their last row.
    to_check: BTreeSet<FileNumber>,
}

impl Schedule {
    pub(crate) fn add(&mut self, row: &DirectoryRow) {
        self.by_start.insert(row.start, row.expires_at);
        self.by_expiry.insert((row.expires_at, row.start));
    }

    pub(super) fn remove(&mut self, start: Location) {
        if let Some(expires_at) = self.by_start.remove(&start) {
            self.by_expiry.remove(&(expires_at, start));
        }
        self.check_file(start.file);
    }

    pub(crate) fn check_file(&mut self, file: FileNumber) {
        self.to_check.insert(file);
    }

    /// The start of the only row that can list the record at `location`.
    pub(super) fn row_before(&self, location: Location) -> Option<Location> {
        let (&start, _) = self.by_start.range(..=location).next_back()?;
        (start.file == location.file).then_some(start)
    }

    pub(super) fn first(&self) -> Option<(Timestamp, Location)> {
        self.by_expiry.first().copied()
    }

    pub(super) fn take_empty_files(&mut self) -> Vec<FileNumber> {
        let files = std::mem::take(&mut self.to_check).into_iter();
        files
            .filter(|&file| self.row_before(Location { file, offset: u32::MAX }).is_none())
            .collect()
    }
}
