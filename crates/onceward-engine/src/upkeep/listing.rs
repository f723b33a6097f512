//! Choosing the records of a listing's next page.

use onceward_core::{Record, Result, Scan};

use super::{EndedClaims, RowNumber, Upkeep};
use crate::archive::{FileSlot, Pinned};
use crate::format::directory::{DirectoryEntry, DirectoryRow, Kind};
use crate::keyspace::Keyspace;

/// Bounds the time for which a page that selects little keeps a checkpoint waiting.
const PAGE_ROWS_MAX: usize = 512;

/// Rows with only the entries that a page selects, and their files.
#[derive(Default)]
pub(crate) struct ListedRows {
    pub(crate) rows: Vec<(DirectoryRow, Option<Pinned>)>,
    /// The last row that was looked at, if more follow.
    pub(crate) after: Option<RowNumber>,
}

impl Upkeep {
    /// The selected records of the recent keys that are not open, and the last directory row.
    /// If they are more than a page, they are worth a checkpoint, and are then among the rows.
    pub(crate) fn list_recent(&self, scan: &Scan) -> Result<(Vec<Record>, RowNumber)> {
        let Keyspace { journal, shards, clock, .. } = &*self.keyspace;
        self.take_turn(|state| {
            let (now, mut records, mut bytes) = (clock.now(), Vec::new(), 0);
            for shard in shards.each() {
                let found = shard.closed_records(scan.unfinished_only, journal)?;
                drop(shard);
                let selected = found.into_iter().filter(|record| scan.selects(record, now));
                records.extend(selected.inspect(|record| bytes += record.usage().bytes));
                if records.len() > Scan::PAGE_RECORDS || bytes > Scan::PAGE_BYTES {
                    records.clear();
                    journal.drain()?;
                    self.run_checkpoint(state, EndedClaims::Skip)?;
                    break;
                }
            }
            Ok((records, state.schedule.last_number))
        })
    }

    /// It has the turn, so that no record moves between the directory's and the index's word on it.
    /// `room` is how many records the page may still take.
    pub(crate) fn list_rows(
        &self,
        scan: &Scan,
        span: (RowNumber, RowNumber),
        room: usize,
    ) -> Result<ListedRows> {
        let Keyspace { archive, shards, clock, .. } = &*self.keyspace;
        // A damaged row fails this call, and does not stop the store.
        let list = |schedule: &super::Schedule| {
            let (snapshot, now) = (self.catalog.snapshot()?, clock.now());
            let (mut listed, mut records, mut bytes) = (ListedRows::default(), 0, 0);
            let mut rows = schedule.rows_between(span, scan.unfinished_only).peekable();
            for _ in 0..PAGE_ROWS_MAX {
                let Some((number, start)) = rows.next() else { break };
                listed.after = rows.peek().and(Some(number));
                let row = snapshot.directory_row(start)?;
                let is_wanted = |entry: &&DirectoryEntry| {
                    now < row.expires_at
                        && scan.tenant.as_ref().is_none_or(|it| it.prefix() == row.tenant(entry))
                        && (!scan.unfinished_only || entry.kind == Kind::Abandoned)
                        && shards.lock(entry.hash).is_indexed(entry)
                };
                let row = DirectoryRow {
                    entries: row.live().filter(is_wanted).copied().collect(),
                    ..row
                };
                (records, bytes) = (records + row.entries.len(), bytes + row.live_bytes());
                listed.rows.push((row, archive.pin(FileSlot::of(start.file))));
                if records >= room || bytes >= Scan::PAGE_BYTES {
                    break;
                }
            }
            Ok(listed)
        };
        self.take_turn(|state| Ok(list(&state.schedule)))?
    }
}
