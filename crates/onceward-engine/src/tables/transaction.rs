//! A transaction reads through three layers: its own writes, the recent ones, and the catalog.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::{Bound, ControlFlow, Range};
use std::sync::atomic::Ordering::Relaxed;

use onceward_core::{
    Blob, Error, ErrorKind, KeyBounds, Result, Row, TenantName, Ticket, Transaction, Usage,
};

use super::{Tables, cost_of, key};
use crate::catalog::{PAGE_BYTES, Table, row_bytes};
use crate::format::entry::RowWrite;
use crate::journal::Cost;

const KEY_BYTES_MAX: usize = 1024;
/// Bounds the memory of one `clear_some`.
const CLEAR_ROWS: usize = 64;
/// So many queues can be emptied side by side in one transaction, at no cost for what is gone.
const EMPTY_SPANS_MAX: usize = 64;

/// What one transaction may do.
#[derive(Clone, Copy, Debug)]
pub struct TransactionLimits {
    /// The most that it writes.
    pub written_bytes: usize,
    /// The most that one read of a range returns.
    pub range_bytes: usize,
}

/// Writes to a tenant's tables, with the bytes that they replace and add.
#[derive(Default)]
pub(crate) struct RowWrites {
    pub(crate) writes: Vec<RowWrite>,
    pub(crate) old: Usage,
    pub(crate) new: Usage,
    /// How many of the writes go to a page that an earlier one of them changes anyway.
    adjacent: u64,
}

impl RowWrites {
    pub(crate) fn cost(&self) -> Cost {
        let cost = cost_of(&self.writes);
        Cost { rows: cost.rows - self.adjacent, replaced_bytes: self.old.bytes, ..cost }
    }
}

struct Written {
    value: Option<Blob>,
    /// The length of the committed value that it replaces.
    replaces: Option<usize>,
}

pub(crate) struct OpenTransaction<'a> {
    tables: &'a Tables,
    tenant: &'a TenantName,
    limits: TransactionLimits,
    written: BTreeMap<Blob, Written>,
    written_bytes: usize,
    adjacent: u64,
    /// For each start of a range that it has read, the key before which that range has no row.
    empty_spans: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
    /// The newest write that it has seen.
    read_ticket: Cell<Ticket>,
    /// A failed read or write fails the commit, even if the closure carries on.
    failure: OnceCell<Error>,
}

impl<'a> OpenTransaction<'a> {
    pub(crate) fn new(
        tables: &'a Tables,
        tenant: &'a TenantName,
        limits: TransactionLimits,
    ) -> Self {
        Self {
            tables,
            tenant,
            limits,
            written: BTreeMap::new(),
            written_bytes: 0,
            adjacent: 0,
            empty_spans: RefCell::default(),
            read_ticket: Cell::default(),
            failure: OnceCell::new(),
        }
    }

    /// Its writes, and the newest write that it has seen.
    pub(crate) fn finish(self) -> Result<(RowWrites, Ticket)> {
        if let Some(failure) = self.failure.into_inner() {
            return Err(failure);
        }
        let mut rows = RowWrites { adjacent: self.adjacent, ..RowWrites::default() };
        for (key, Written { value, replaces }) in self.written {
            rows.old += key::usage(&key, replaces);
            rows.new += key::usage(&key, value.as_ref().map(|value| value.len()));
            rows.writes.push(RowWrite { key, value });
        }
        Ok((rows, self.read_ticket.get()))
    }

    fn noted<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.failure.get_or_init(|| error).clone())
    }

    fn saw(&self, ticket: Ticket) {
        self.read_ticket.set(self.read_ticket.get().max(ticket));
    }

    fn stored_key(&self, table: &str, key: &[u8]) -> Result<Blob> {
        if key.len() > KEY_BYTES_MAX {
            let message =
                format!("the row's key is {} bytes; the limit is {KEY_BYTES_MAX}", key.len());
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(Blob::concat(&[&key::table_prefix(self.tenant, table)?, key]))
    }

    fn committed(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        if let Some((value, ticket)) = self.tables.recent.read().get(key) {
            self.saw(*ticket);
            return Ok(value.as_deref().map(<[u8]>::to_vec));
        }
        // Rows stop being recent only after their commit, so a snapshot taken now has them.
        self.tables.catalog.snapshot()?.get(Table::Rows, key)
    }

    fn write(&mut self, key: Blob, value: Option<Blob>) -> Result<()> {
        let replaces = match self.written.get(&key) {
            Some(earlier) => {
                self.written_bytes -=
                    RowWrite { key: key.clone(), value: earlier.value.clone() }.bytes_bound();
                earlier.replaces
            }
            None => self.committed(&key)?.map(|value| value.len()),
        };
        let write = RowWrite { key, value };
        self.written_bytes += write.bytes_bound();
        let limit = self.limits.written_bytes;
        if self.written_bytes > limit {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("the transaction writes over {limit} bytes"),
            ));
        }
        if write.value.is_some() {
            self.empty_spans.get_mut().iter_mut().for_each(|(start, end)| {
                if (start.as_slice()..end.as_slice()).contains(&&*write.key) {
                    *end = write.key.to_vec();
                }
            });
        }
        self.written.insert(write.key, Written { value: write.value, replaces });
        Ok(())
    }

    /// The first `limit` rows from `start` up to `end`, with their stored keys.
    fn rows(&self, (start, end): (Vec<u8>, Vec<u8>), limit: usize) -> Result<Vec<Row>> {
        let mut empty_spans = self.empty_spans.borrow_mut();
        let first = empty_spans.get(&start).unwrap_or(&start);
        if *first >= end || limit == 0 {
            return Ok(Vec::new());
        }
        let mut rows = self.committed_rows(first..&end, limit)?;
        let last = rows.get(limit - 1).map_or(&end, |(key, _)| key);
        let bounds = (Bound::Included(first.as_slice()), Bound::Excluded(last.as_slice()));
        let own = self.written.range::<[u8], _>(bounds);
        let own = own.filter_map(|(key, it)| Some((key.to_vec(), it.value.as_ref()?.to_vec())));
        let own: Vec<_> = own.take(limit).collect();
        rows.extend(own);
        rows.sort();
        rows.truncate(limit);
        if empty_spans.len() == EMPTY_SPANS_MAX && !empty_spans.contains_key(&start) {
            empty_spans.clear();
        }
        empty_spans.insert(start, rows.first().map_or(end, |(key, _)| key.clone()));
        Ok(rows)
    }

    /// The first `limit` committed rows that this transaction has not written, in order.
    fn committed_rows(&self, span: Range<&Vec<u8>>, limit: usize) -> Result<Vec<Row>> {
        let bounds = (Bound::Included(span.start.as_slice()), Bound::Excluded(span.end.as_slice()));
        let (mut rows, mut newer_keys) = (Vec::<Row>::new(), Vec::new());
        let (recent, mut bytes) = (self.tables.recent.read(), 0);
        let mut copy = |key: &[u8], value: &[u8]| {
            bytes += size_of::<Row>() + key.len() + value.len();
            if bytes > self.limits.range_bytes {
                let limit = self.limits.range_bytes;
                let message = format!("the range holds over {limit} bytes: read it in parts");
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
            Ok((key.to_vec(), value.to_vec()))
        };
        for (key, (value, ticket)) in recent.range::<[u8], _>(bounds) {
            self.saw(*ticket);
            newer_keys.push(key.clone());
            let value = value.as_ref().filter(|_| !self.written.contains_key(key));
            rows.extend(value.map(|value| copy(key, value)).transpose()?);
            if rows.len() == limit {
                break;
            }
        }
        // Under that lock, so that both show the same moment.
        let snapshot = self.tables.catalog.snapshot()?;
        drop(recent);
        self.tables.passed_rows.fetch_add((newer_keys.len() - rows.len()) as u64, Relaxed);

        let (last, mut wanted) = (rows.get(limit - 1).map(|(key, _)| key.clone()), limit);
        let bounds = (bounds.0, last.as_deref().map_or(bounds.1, Bound::Excluded));
        snapshot.range(Table::Rows, bounds, |key, value| {
            let is_replaced = newer_keys.binary_search_by(|newer| (**newer).cmp(key)).is_ok();
            if !is_replaced && !self.written.contains_key(key) {
                rows.push(copy(key, value)?);
                wanted -= 1;
            }
            Ok(if wanted > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        rows.sort();
        rows.truncate(limit);
        Ok(rows)
    }
}

impl Transaction for OpenTransaction<'_> {
    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.noted(self.stored_key(table, key).and_then(|key| match self.written.get(&key) {
            Some(written) => Ok(written.value.as_deref().map(<[u8]>::to_vec)),
            None => self.committed(&key),
        }))
    }

    fn range(&self, table: &str, bounds: KeyBounds, limit: usize) -> Result<Vec<Row>> {
        let prefix = self.noted(key::table_prefix(self.tenant, table))?;
        let mut rows = self.noted(self.rows(key::span(&prefix, bounds), limit))?;
        rows.iter_mut().for_each(|(key, _)| drop(key.drain(..prefix.len())));
        Ok(rows)
    }

    fn set(&mut self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let written =
            self.stored_key(table, key).and_then(|key| self.write(key, value.map(Blob::from)));
        self.noted(written)
    }

    fn clear_some(&mut self) -> Result<u64> {
        let everything = key::span(self.tenant.prefix(), (Bound::Unbounded, Bound::Unbounded));
        let rows = self.noted(self.rows(everything, CLEAR_ROWS))?;
        for (key, value) in &rows {
            self.written.insert(
                key.as_slice().into(),
                Written { value: None, replaces: Some(value.len()) },
            );
        }
        // A purge is how a full disk gets its space back, so it must not be charged a page a row.
        let bytes: u64 = rows.iter().map(|(key, value)| row_bytes(key, value)).sum();
        self.adjacent += (rows.len() as u64).saturating_sub(bytes / PAGE_BYTES + 2);
        Ok(rows.len() as u64)
    }
}
