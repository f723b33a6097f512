//! What the journal's lock guards: the log, the waiting callers, and the positions in the ring.

use std::sync::Arc;
use std::task::Waker;

use onceward_core::{EngineStats, Ticket, Timestamp};

use super::log::{Log, Mark};
use crate::format::group::{GROUP_HEADER_BYTES, GroupHeader, Position};

/// Only one woken caller in this many reports that it has resumed, which spares the others the lock.
pub(super) const RESUME_SAMPLE: u32 = if cfg!(test) { 2 } else { 8 };

/// What the writer thread is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Writer {
    #[default]
    Idle,
    /// It lets the open group grow, and wakes by itself.
    Delaying,
    /// It is awake, or was told to wake.
    Active,
}

/// The end of a group.
#[derive(Clone, Copy, Default)]
pub(crate) struct GroupEnd {
    pub(crate) ticket: Ticket,
    pub(crate) position: Position,
    pub(super) mark: Mark,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Its entries after `started` are the open group.
    pub(super) log: Log,
    /// The entries that the running checkpoint reads.
    pub(super) frozen: Option<Arc<Log>>,
    /// The memory of the last checkpoint's log, for the next.
    pub(super) spare_log: Log,
    /// The memory of the last group, for the next.
    pub(super) spare_group: Vec<u8>,
    /// No record in `log` expires before this.
    pub(super) first_expiry: Option<Timestamp>,

    pub(super) open_waiters: Vec<Waker>,
    pub(super) flushing_waiters: Vec<Waker>,
    /// About how many callers were woken with their answer, and have not had a core to take it yet.
    pub(super) unresumed: u64,
    pub(super) writer: Writer,
    pub(super) is_flushing: bool,

    /// The last group whose flush began.
    pub(super) started: GroupEnd,
    /// The last group whose callers were answered.
    pub(super) acknowledged: GroupEnd,
    /// The end of the groups when the last sync began. No later group may touch a sector before it.
    pub(super) sync_began: Position,
    pub(super) synced: Position,
    /// The end of the last group with entries, until a later group records that it was synced.
    pub(super) unsealed: Option<Position>,
    /// The ring is free before this.
    pub(super) tail: Position,
    pub(super) stats: EngineStats,
}

impl Queue {
    pub(super) fn open_entries(&self) -> u64 {
        self.log.end().entries - self.started.mark.entries
    }

    /// The bytes of the ring that are in use, or that the open group will take.
    pub(super) fn used_bytes(&self) -> u64 {
        let open_bytes = self.log.end().bytes - self.started.mark.bytes;
        self.started.position.0 - self.tail.0 + open_bytes as u64
    }

    /// Whether to flush the open group now. While many callers wait for a core, those answered
    /// next would only queue behind them, and each sync takes CPU time from them all.
    pub(super) fn is_worth_flushing(&self) -> bool {
        self.open_entries() >= 2 * self.unresumed
    }

    /// Whether the open group would wait unless a caller flushes it or wakes the writer.
    pub(super) fn needs_submit(&self) -> bool {
        !self.is_flushing
            && self.open_entries() > 0
            && (self.writer == Writer::Idle
                || self.writer == Writer::Delaying && self.is_worth_flushing())
    }

    /// Closes the open group. Returns its header, and its bytes with room for that header.
    pub(super) fn begin_group(&mut self) -> (GroupHeader, Vec<u8>) {
        let mut bytes = std::mem::take(&mut self.spare_group);
        bytes.resize(GROUP_HEADER_BYTES, 0);
        bytes.extend_from_slice(self.log.bytes_after(self.started.mark));
        // Relaxed groups lie end to end, but a torn write must not reach a sector that was synced.
        let follows = self.started.position;
        let shares_synced_sector = self.sync_began.max(self.synced).next_sector() > follows;
        let start = if shares_synced_sector { follows.next_sector() } else { follows };
        let end = Position(start.0 + bytes.len() as u64);
        self.unsealed = (self.open_entries() > 0).then_some(end);
        self.started = GroupEnd {
            ticket: Ticket(self.started.ticket.0 + 1),
            position: end,
            mark: self.log.end(),
        };
        self.is_flushing = true;
        std::mem::swap(&mut self.open_waiters, &mut self.flushing_waiters);
        (GroupHeader { start, end, follows, synced: self.synced }, bytes)
    }

    /// Notes that the group was written. Returns the callers to wake.
    pub(super) fn end_group(&mut self, bytes: Vec<u8>) -> Vec<Waker> {
        self.stats.groups += 1;
        self.stats.writes += self.started.mark.entries - self.acknowledged.mark.entries;
        (self.acknowledged, self.spare_group) = (self.started, bytes);
        self.unresumed +=
            u64::from(self.flushing_waiters.len() as u32 / RESUME_SAMPLE * RESUME_SAMPLE);
        let room = Vec::with_capacity(self.flushing_waiters.len());
        std::mem::replace(&mut self.flushing_waiters, room)
    }
}
