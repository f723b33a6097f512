//! The row that holds the wall clock's lead over the store's time.
//!
//! As a table row it travels in the journal, ahead of the writes that depend on it, and every copy
//! of the store keeps it.

use onceward_core::{Result, Span, Timestamp, codec};

use super::{Blocked, Keyspace, needs_room};
use crate::catalog::{Catalog, Table};
use crate::format::entry::{Entry, NewEntry, RowWrite};
use crate::journal::{Demand, EncodedEntry, Priority};
use crate::tables::cost_of;

/// The prefix of the empty tenant name, which no caller has. It sorts before all other rows.
pub(crate) const CLOCK_ROW: &[u8] = &[0, 0];

/// The newest lead in the journal's `entries`, or else the catalog's.
pub(crate) fn saved_lead(catalog: &Catalog, entries: &[Entry]) -> Result<Span> {
    let mut rows = entries.iter().flat_map(|entry| &entry.rows);
    let value = match rows.rfind(|row| *row.key == *CLOCK_ROW) {
        Some(row) => row.value.as_deref().map(Vec::from),
        None => catalog.snapshot()?.get(Table::Rows, CLOCK_ROW)?,
    };
    value.map_or(Ok(Span::default()), |value| codec::decode(&value))
}

impl Keyspace {
    /// Appends the row, if the wall clock has stepped. The caller must submit it.
    #[inline]
    pub(crate) fn save_clock_step(&self, now: Timestamp) -> Result<(), Blocked> {
        self.clock.save_step(now, |lead| {
            let value = Some(codec::encode(&lead).as_slice().into());
            let rows = &[RowWrite { key: CLOCK_ROW.into(), value }];
            let bytes = &NewEntry { at: now, write: None, rows }.encode();
            let (ring_bytes, cost) = (bytes.len() as u64, cost_of(rows));
            let demand = &Demand { ring_bytes, cost, priority: Priority::Always };
            let entry = EncodedEntry { bytes, change: None, rows, demand };
            let appended = self.journal.lock().push(&entry, false)?;
            appended.map(drop).ok_or_else(|| needs_room(demand))
        })
    }
}
