//! Paging through the records in the order of their ids.
//!
//! New keys often sort last, so a listing that is slower than the writers would follow them for ever.
//! It leaves out the keys that were created after it began, and so passes over them quickly.

use onceward_core::{Cursor, Page, Record, Scan, Timestamp};
use onceward_remote::Tried;

use crate::client::Postgres;
use crate::driver::{Row, Statement, Value};
use crate::limiter::Share;
use crate::rows::{bounds, id_in, record_in};

/// The moment of a listing's first page.
#[derive(Clone, Copy)]
struct Start {
    time: Timestamp,
    /// No transaction from this one on had ended. Rows hold only the low 32 bits of such a number.
    transaction: u64,
}

impl Start {
    /// A record's own time may come from a clock that was ahead. So the server must also say that the
    /// row was written since, or an export could lose a key.
    fn precedes(self, row: &Row, record: &Record) -> Tried<bool> {
        let transactions_since = row.number(6)?.wrapping_sub(self.transaction) as i32;
        Ok(transactions_since >= 0 && record.created() > self.time)
    }

    fn cursor_after(self, id: &[u8]) -> Cursor {
        Cursor::encode(&(self.time, self.transaction, id))
    }

    /// Also returns the id that the next page follows.
    fn of_cursor(cursor: &Cursor) -> Tried<(Self, &[u8])> {
        let (time, transaction, id) = cursor.decode()?;
        Ok((Self { time, transaction }, id))
    }
}

impl Postgres {
    pub(crate) async fn read_page(&self, scan: &Scan) -> Tried<Page> {
        let (start, after) = scan.after.as_ref().map(Start::of_cursor).transpose()?.unzip();
        let [first, end] = bounds(scan.tenant.as_ref(), after);
        let next_page =
            Statement::new(&self.sql().scan, [first, end, Value::Bool(scan.unfinished_only)]);
        let rows = self.read_rows(Share::All, next_page).await?;
        let mut page = Page {
            records: Vec::new(),
            now: Timestamp::default(),
            next: None,
            unreadable: Vec::new(),
        };
        for row in &rows {
            match (id_in(row, 3).and_then(|id| record_in(row, &id)), start) {
                (Ok(Some(record)), Some(start)) if start.precedes(row, &record)? => {}
                (Ok(record), _) => page.records.extend(record),
                (Err(fault), _) => page.unreadable.push(fault.into_unreadable()?),
            }
        }
        if let Some(last) = rows.last() {
            page.now = last.time(0)?;
            let read = last.number(4)? as usize;
            if read == Scan::PAGE_RECORDS || rows.len() < read {
                let start = start.unwrap_or(Start { time: page.now, transaction: last.number(5)? });
                page.next = Some(start.cursor_after(last.bytes(3)?));
            }
        }
        Ok(page)
    }
}
