//! Paging through the records: the open claims, the other recent keys, and then the archive.
//!
//! A listing ends at the directory rows that exist when it reads the recent keys, and a record keeps
//! its place among those. So each record that stays as it is appears once, however fast others write.

use std::ops::{Bound, ControlFlow};

use onceward_core::{Cursor, Page, Record, Result, Scan};
use serde::{Deserialize, Serialize};

use super::verify::read_records;
use crate::catalog::Table;
use crate::format::directory::DirectoryEntry;
use crate::open::OpenStore;
use crate::tables::TableRow;
use crate::upkeep::RowNumber;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Position {
    /// The open claims of this shard are next.
    Claims(usize),
    /// The directory rows after the first number are, up to the second.
    Rows(RowNumber, RowNumber),
}

pub(crate) fn scan(store: &OpenStore, scan: &Scan) -> Result<Page> {
    let OpenStore { keyspace, upkeep, opening, .. } = store;
    let cursor = scan.after.as_ref().map(Cursor::decode::<(u64, Position)>).transpose()?;
    // Positions mean nothing to another opening, which lists everything again.
    let cursor = cursor.filter(|(made_by, _)| made_by == opening);
    let mut next = Some(cursor.map_or(Position::Claims(0), |(_, position)| position));
    let (now, mut records, mut bytes) = (keyspace.clock.now(), Vec::new(), 0);
    let mut unreadable = Vec::new();
    let has_room =
        |records: &[Record], bytes| records.len() < Scan::PAGE_RECORDS && bytes < Scan::PAGE_BYTES;
    while let Some(Position::Claims(index)) = next.filter(|_| has_room(&records, bytes)) {
        let claims = keyspace.shards.open_claims_at(index, |claim| scan.selects(claim, now));
        let (found, position) = match claims {
            Some(claims) => (claims, Position::Claims(index + 1)),
            None => {
                let (recent, last) = upkeep.list_recent(scan)?;
                (recent, Position::Rows(RowNumber::default(), last))
            }
        };
        bytes += found.iter().map(|record| record.usage().bytes).sum::<u64>();
        records.extend(found);
        next = Some(position);
    }
    if let Some(Position::Rows(after, last)) = next.filter(|_| has_room(&records, bytes)) {
        let listed = upkeep.list_rows(scan, (after, last), Scan::PAGE_RECORDS - records.len())?;
        for (row, file) in &listed.rows {
            let read = |wanted: &dyn Fn(&DirectoryEntry) -> bool| {
                let mut found = Vec::new();
                read_records(store, file.as_ref(), row, wanted, |_, record, _| {
                    found.extend(Some(record).filter(|record| scan.selects(record, now)));
                    Ok(())
                })
                .map(|()| found)
            };
            if let Ok(found) = read(&|_| true) {
                records.extend(found);
                continue;
            }
            for entry in &row.entries {
                match read(&|it| it == entry) {
                    Ok(found) => records.extend(found),
                    Err(error) => unreadable.push(error.try_into()?),
                }
            }
        }
        next = listed.after.map(|after| Position::Rows(after, last));
    }
    // The page shows recent writes, by a record or by the absence of one.
    keyspace.journal.drain()?;
    let next = next.map(|position| Cursor::encode(&(opening, position)));
    Ok(Page { records, now, next, unreadable })
}

pub(crate) fn scan_rows(store: &OpenStore, after: Option<&TableRow>) -> Result<Vec<TableRow>> {
    store.upkeep.checkpoint_all()?;
    let start = after.map_or(Bound::Unbounded, |row| Bound::Excluded(row.stored_key.as_slice()));
    let (mut rows, mut bytes) = (Vec::new(), 0);
    store.catalog.snapshot()?.range(Table::Rows, (start, Bound::Unbounded), |key, value| {
        rows.push(TableRow { stored_key: key.into(), value: value.into() });
        bytes += value.len() as u64;
        let has_room = rows.len() < Scan::PAGE_RECORDS && bytes < Scan::PAGE_BYTES;
        Ok(if has_room { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    Ok(rows)
}
