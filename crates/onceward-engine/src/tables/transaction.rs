//! A transaction reads through three layers: its own writes, the recent ones, and the catalog.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::ops::{Bound, ControlFlow};

use onceward_core::{
    Blob, Error, ErrorKind, KeyBounds, Result, Row, TenantName, Ticket, Transaction, Usage,
};

use super::{Tables, key};
use crate::catalog::Table;
use crate::format::entry::RowWrite;

const KEY_BYTES_MAX: usize = 1024;
/// Bounds the memory of one `clear_some`.
const CLEAR_ROWS: usize = 64;

/// Writes to a tenant's tables, with the bytes that they replace and add.
#[derive(Default)]
pub(crate) struct RowWrites {
    pub(crate) writes: Vec<RowWrite>,
    pub(crate) old: Usage,
    pub(crate) new: Usage,
}

struct Written {
    value: Option<Blob>,
    /// The length of the committed value that it replaces.
    replaces: Option<usize>,
}

pub(crate) struct OpenTransaction<'a> {
    tables: &'a Tables,
    tenant: &'a TenantName,
    written: BTreeMap<Blob, Written>,
    written_bytes: usize,
    /// The newest write that it has seen.
    read_ticket: Cell<Ticket>,
    /// A failed read or write fails the commit, even if the closure carries on.
    failure: OnceCell<Error>,
}

impl<'a> OpenTransaction<'a> {
    pub(crate) fn new(tables: &'a Tables, tenant: &'a TenantName) -> Self {
        Self {
            tables,
            tenant,
            written: BTreeMap::new(),
            written_bytes: 0,
            read_ticket: Cell::default(),
            failure: OnceCell::new(),
        }
    }

    /// Its writes, and the newest write that it has seen.
    pub(crate) fn finish(self) -> Result<(RowWrites, Ticket)> {
        if let Some(failure) = self.failure.into_inner() {
            return Err(failure);
        }
        let mut rows = RowWrites::default();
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
        let limit = self.tables.transaction_bytes_max;
        if self.written_bytes > limit {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("the transaction writes over {limit} bytes"),
            ));
        }
        self.written.insert(write.key, Written { value: write.value, replaces });
        Ok(())
    }

    /// The first `limit` rows from `start` up to `end`, with their stored keys.
    fn rows(&self, (start, end): (Vec<u8>, Vec<u8>), limit: usize) -> Result<Vec<Row>> {
        if start >= end || limit == 0 {
            return Ok(Vec::new());
        }
        let bounds = (Bound::Included(start.as_slice()), Bound::Excluded(end.as_slice()));
        let mut newer: BTreeMap<Blob, Option<Blob>> = self
            .written
            .range::<[u8], _>(bounds)
            .map(|(key, written)| (key.clone(), written.value.clone()))
            .collect();
        let recent = self.tables.recent.read();
        let mut wanted = limit;
        for (key, (value, ticket)) in recent.range::<[u8], _>(bounds) {
            self.saw(*ticket);
            wanted -=
                usize::from(newer.entry(key.clone()).or_insert_with(|| value.clone()).is_some());
            if wanted == 0 {
                break;
            }
        }
        // Under that lock, so that both show the same moment.
        let snapshot = self.tables.catalog.snapshot()?;
        drop(recent);

        let mut rows: Vec<Row> = Vec::new();
        snapshot.range(Table::Rows, bounds, |key, value| {
            if !newer.contains_key(key) {
                rows.push((key.to_vec(), value.to_vec()));
            }
            Ok(if rows.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        rows.extend(
            newer
                .into_iter()
                .filter_map(|(key, value)| Some((key.to_vec(), value?.to_vec())))
                .take(limit),
        );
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
        Ok(rows.len() as u64)
    }
}
