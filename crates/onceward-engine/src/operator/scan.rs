//! Paging through the records: the open claims, and then the archive. Each page has its own view.

use std::ops::{Bound, ControlFlow};

use onceward_core::{Blob, Cursor, Error, ErrorKind, Page, Record, Result, Scan, codec};

use super::verify::read_records;
use crate::catalog::Table;
use crate::format::directory::{DirectoryEntry, DirectoryRow, Kind};
use crate::open::OpenStore;
use crate::tables::TableRow;

const TABLES: [Table; 2] = [Table::Claims, Table::Directory];
/// Bounds the time of a page that selects little.
const PAGE_ROWS_MAX: usize = 4096;

pub(crate) fn scan(store: &OpenStore, scan: &Scan) -> Result<Page> {
    // A cursor is a place in `TABLES` and the last key that was read there.
    let (first_table, mut after) = match &scan.after {
        None => store.upkeep.checkpoint_all().map(|_| (0, None))?,
        Some(cursor) => codec::decode::<(usize, Option<Blob>)>(&cursor.0)
            .map_err(|_| Error::new(ErrorKind::InvalidInput, "the cursor is another store's"))?,
    };
    let (view, now) = (store.upkeep.view()?, store.keyspace.clock.now());
    let (mut page, mut rows, mut bytes) = (Page { records: Vec::new(), now, next: None }, 0, 0);
    for (number, table) in TABLES.into_iter().enumerate().skip(first_table) {
        let start = after.take();
        let bounds = (start.as_deref().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        view.snapshot.range(table, bounds, |key, value| {
            let mut offer = |record: Record| {
                if scan.selects(&record, now) {
                    bytes += record.usage().bytes;
                    page.records.push(record);
                }
                Ok(())
            };
            if table == Table::Claims {
                offer(codec::decode(value)?)?;
            } else {
                let row = DirectoryRow::decode(key, value)?;
                let wanted = |entry: &DirectoryEntry| {
                    now < row.expires_at
                        && scan
                            .tenant
                            .as_ref()
                            .is_none_or(|tenant| tenant.prefix() == row.tenant(entry))
                        && (!scan.unfinished_only || entry.kind == Kind::Abandoned)
                };
                read_records(store, &view, &row, wanted, |_, record, _| offer(record))?;
            }
            rows += 1;
            if rows < PAGE_ROWS_MAX
                && bytes < Scan::PAGE_BYTES
                && page.records.len() < Scan::PAGE_RECORDS
            {
                return Ok(ControlFlow::Continue(()));
            }
            page.next =
                Some(Cursor(codec::encode(&(number, Some(Blob::from(key)))).as_slice().into()));
            Ok(ControlFlow::Break(()))
        })?;
        if page.next.is_some() {
            break;
        }
    }
    Ok(page)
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
