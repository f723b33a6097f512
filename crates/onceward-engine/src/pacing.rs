//! How much a checkpoint gives way to claims.
//!
//! On few cores the journal's writer, woken by the disk, can wait a whole scheduler tick behind a
//! checkpoint that never blocks, and so does every caller.

use std::cell::Cell;

use crate::archive::Pace;
use crate::journal::{Backlog, Journal};

/// Some tens of microseconds of work.
const RECORDS_A_TURN: usize = 128;
/// Larger groups mean that callers wait for a core rather than for the disk.
const LARGEST_LIGHT_GROUP: u64 = 64;

pub(crate) struct Pacer<'a> {
    journal: &'a Journal,
    pub(crate) pace: Pace,
    /// From this lag on, giving way risks a full ring, which would stop every write.
    urgent_lag_bytes: u64,
    records: Cell<usize>,
}

impl<'a> Pacer<'a> {
    pub(crate) fn new(journal: &'a Journal, backlog: &Backlog, ring_bytes: u64) -> Self {
        let lightly_loaded = backlog.writes <= backlog.groups * LARGEST_LIGHT_GROUP;
        let behind = backlog.bytes > ring_bytes / 10 * 3;
        let pace = match (lightly_loaded, behind) {
            (true, false) => Pace::Gentle,
            (true, true) => Pace::Hurried,
            (false, _) => Pace::Crowded,
        };
        Self { journal, pace, urgent_lag_bytes: ring_bytes / 10 * 6, records: Cell::new(0) }
    }

    /// Call it holding no shard's lock.
    pub(crate) fn handled(&self, records: usize) {
        let records = self.records.get() + records;
        self.records.set(records % RECORDS_A_TURN);
        if records >= RECORDS_A_TURN
            && self.journal.stats().checkpoint_lag_bytes < self.urgent_lag_bytes
        {
            std::thread::yield_now();
        }
    }
}
