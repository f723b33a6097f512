//! Copying the live records out of an archive file, a few rows at a time. The file goes with its
//! last row.

use onceward_core::Result;

use super::{State, Upkeep};
use crate::archive::{FileSlot, RowCopy};
use crate::base::fault::broken;
use crate::catalog::Table;
use crate::format::directory::DirectoryRow;
use crate::format::frame::{FRAME_HEAD_BYTES, FileNumber};
use crate::format::meta::Waste;
use crate::journal::Cost;
use crate::keyspace::Keyspace;

/// The most directory rows in one step.
const STEP_ROWS: usize = 256;

/// A file's first rows, and the bytes of their live records.
pub(super) struct CopyStep {
    rows: Vec<DirectoryRow>,
    pub(super) bytes: u64,
    pub(super) is_last: bool,
}

impl CopyStep {
    pub(super) fn cost(&self) -> Cost {
        let listed_bytes = self.rows.iter().map(|row| row.encode().len() as u64).sum();
        let rows = Cost::of_rows(self.rows.len() as u64, listed_bytes);
        rows + Cost::of_record(self.bytes as usize, false)
    }
}

impl Upkeep {
    pub(super) fn plan_copy(&self, state: &State, file: FileNumber) -> Result<CopyStep> {
        let (snapshot, mut starts) = (self.catalog.snapshot()?, state.schedule.rows_in(file));
        let mut step = CopyStep { rows: Vec::new(), bytes: 0, is_last: false };
        while step.bytes < self.step_bytes() && step.rows.len() < STEP_ROWS {
            let Some(start) = starts.next() else { break };
            let mut row = snapshot.directory_row(start)?;
            row.entries = row.live().copied().collect();
            step.bytes += row.live_bytes();
            step.rows.push(row);
        }
        Ok(CopyStep { is_last: starts.next().is_none(), ..step })
    }

    /// Reads the step's records, each with its check.
    pub(super) fn read_copies(&self, step: CopyStep) -> Result<Vec<RowCopy>> {
        let archive = &self.keyspace.archive;
        let read = |row: DirectoryRow| {
            let file = archive.pin(FileSlot::of(row.start.file));
            let (file, mut records) = (file.ok_or_else(|| broken("a row has a file"))?, Vec::new());
            archive.read_each(&file, &row.entries, &mut |_, read| {
                read.map(|(_, frame)| records.push(frame[FRAME_HEAD_BYTES..].to_vec()))
            })?;
            Ok(RowCopy { row, records })
        };
        step.rows.into_iter().map(read).collect()
    }

    /// Appends the records to another file, and commits that they are there.
    ///
    /// It also copies a record that a write in the log has replaced, since a crash may lose that write.
    pub(super) fn write_copies(&self, state: &mut State, copies: &[RowCopy]) -> Result<()> {
        let Keyspace { archive, shards, clock, .. } = &*self.keyspace;
        let appended = state.appender.append_copies(archive, copies, clock.now())?;
        state.files.add_appended(&appended);
        // The index comes before the commit, which may delete the old file.
        for (RowCopy { row: old, .. }, new) in copies.iter().zip(&appended.rows) {
            for (old, new) in old.entries.iter().zip(&new.entries) {
                if !shards.lock(old.hash).reindex(old, new) {
                    state.moved.insert(old.location, new.location);
                }
            }
            state.schedule.replace(old.start, new);
            // What is left behind is a second copy, which a later erasure of its key must reach.
            let waste =
                Waste { bytes: old.live_bytes(), has_erased: false, has_earlier_states: true };
            state.files.add_waste(old.start.file, waste);
        }
        self.commit(state, |update| {
            for (RowCopy { row: old, .. }, new) in copies.iter().zip(&appended.rows) {
                update.set(Table::Directory, &old.start.to_key(), None)?;
                update.set_directory_row(new)?;
            }
            Ok(())
        })
    }
}
