//! Which directory rows exist, when each expires, and in which order listings visit them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included};

use onceward_core::Timestamp;
use serde::{Deserialize, Serialize};

use crate::format::directory::{DirectoryRow, Kind};
use crate::format::frame::{FileNumber, Location};

/// Counts the rows since the opening. A row keeps its number when it is copied to another file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RowNumber(u64);

#[derive(Default)]
pub(crate) struct Schedule {
    by_start: BTreeMap<Location, (Timestamp, RowNumber)>,
    by_expiry: BTreeSet<(Timestamp, Location)>,
    by_number: BTreeMap<RowNumber, Location>,
    /// The same for the rows that list an abandoned record.
    with_doubts: BTreeMap<RowNumber, Location>,
    pub(super) last_number: RowNumber,
    /// Files that may have lost their last row.
    to_check: BTreeSet<FileNumber>,
}

impl Schedule {
    pub(crate) fn add(&mut self, row: &DirectoryRow) {
        self.last_number.0 += 1;
        self.insert(row, self.last_number);
    }

    fn insert(&mut self, row: &DirectoryRow, number: RowNumber) {
        self.by_start.insert(row.start, (row.expires_at, number));
        self.by_expiry.insert((row.expires_at, row.start));
        self.by_number.insert(number, row.start);
        if row.live().any(|entry| entry.kind == Kind::Abandoned) {
            self.with_doubts.insert(number, row.start);
        }
    }

    /// Puts `row` in the place of the one at `start`, unless it has no live record.
    pub(super) fn replace(&mut self, start: Location, row: &DirectoryRow) {
        if let Some(number) = self.remove(start).filter(|_| row.live().next().is_some()) {
            self.insert(row, number);
        }
    }

    pub(super) fn remove(&mut self, start: Location) -> Option<RowNumber> {
        self.check_file(start.file);
        let (expires_at, number) = self.by_start.remove(&start)?;
        self.by_expiry.remove(&(expires_at, start));
        self.by_number.remove(&number);
        self.with_doubts.remove(&number);
        Some(number)
    }

    pub(crate) fn check_file(&mut self, file: FileNumber) {
        self.to_check.insert(file);
    }

    /// The start of the only row that can list the record at `location`.
    pub(super) fn row_before(&self, location: Location) -> Option<Location> {
        let (&start, _) = self.by_start.range(..=location).next_back()?;
        (start.file == location.file).then_some(start)
    }

    pub(super) fn rows_in(&self, file: FileNumber) -> impl Iterator<Item = Location> {
        let [first, last] = [0, u32::MAX].map(|offset| Location { file, offset });
        self.by_start.range(first..=last).map(|(&start, _)| start)
    }

    pub(super) fn rows_between(
        &self,
        (after, last): (RowNumber, RowNumber),
        with_doubts_only: bool,
    ) -> impl Iterator<Item = (RowNumber, Location)> {
        let rows = if with_doubts_only { &self.with_doubts } else { &self.by_number };
        rows.range((Excluded(after), Included(last.max(after)))).map(|(&it, &start)| (it, start))
    }

    pub(super) fn first(&self) -> Option<(Timestamp, Location)> {
        self.by_expiry.first().copied()
    }

    pub(super) fn take_empty_files(&mut self) -> Vec<FileNumber> {
        let files = std::mem::take(&mut self.to_check).into_iter();
        files.filter(|&file| self.rows_in(file).next().is_none()).collect()
    }
}
