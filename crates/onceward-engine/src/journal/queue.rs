//! What the journal's lock guards: the open group, its waiters, and the positions in the ring.

use std::task::Waker;

use onceward_core::{EngineStats, Ticket};

use super::entry::{NewEntry, RowWrite};
use super::group::{HEADER_BYTES, Header, Position};

/// So few are soon running, and are not worth a timer.
const FEW_CALLERS: u64 = 2;

/// Acknowledged writes that the archive does not have yet. Their records are in the shards' logs.
#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) writes: u64,
    pub(crate) rows: Vec<RowWrite>,
    pub(crate) bytes: u64,
    pub(crate) groups: u64,
    pub(crate) end: Position,
    pub(crate) ticket: Ticket,
}

#[derive(Default)]
pub(super) struct Group {
    pub(super) bytes: Vec<u8>,
    pub(super) writes: u64,
    rows: Vec<RowWrite>,
}

impl Group {
    pub(super) fn is_empty(&self) -> bool {
        self.writes == 0
    }

    pub(super) fn push(&mut self, entry: &NewEntry<'_>) {
        if self.bytes.is_empty() {
            self.bytes.resize(HEADER_BYTES, 0);
        }
        entry.encode_into(&mut self.bytes);
        self.rows.extend_from_slice(entry.rows);
        self.writes += 1;
    }
}

/// What the writer thread is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Writer {
    #[default]
    Idle,
    /// It lets the open group grow, and wakes by itself.
    Lingering,
    /// It is awake, or was told to wake.
    Active,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) open: Group,
    /// The buffers of the last group, for the next.
    pub(super) spare: Group,
    pub(super) open_waiters: Vec<Waker>,
    pub(super) flushing_waiters: Vec<Waker>,
    /// The ticket of the last group whose flush began.
    pub(super) started: Ticket,
    pub(super) flushing: bool,
    pub(super) writer: Writer,
    /// Callers that were woken with their answer, and have not had a core to take it yet.
    pub(super) unresumed: u64,
    /// The end of the last group whose flush began.
    pub(super) head: Position,
    /// The head when the last sync began. No later group may touch a sector before it.
    pub(super) sync_began: Position,
    pub(super) synced: Position,
    /// The end of the last group with entries, until a group behind it vouches for its sync.
    pub(super) unsealed: Option<Position>,
    /// The archive has everything before it.
    pub(super) tail: Position,
    pub(super) backlog: Backlog,
    pub(super) stats: EngineStats,
}

impl Queue {
    /// Whether to flush the open group now. While many callers wait for a core, those answered
    /// next would only queue behind them, and each sync takes CPU time from them all.
    pub(super) fn is_ripe(&self) -> bool {
        self.unresumed <= FEW_CALLERS || self.open.writes >= 2 * self.unresumed
    }

    pub(super) fn begin_group(&mut self, group: &mut Group) -> Header {
        group.bytes.resize(group.bytes.len().max(HEADER_BYTES), 0);
        // Relaxed groups lie end to end, but a torn write must not reach a sector that was synced.
        let shares_synced_sector = self.sync_began.max(self.synced).next_sector() > self.head;
        let start = if shares_synced_sector { self.head.next_sector() } else { self.head };
        let end = Position(start.0 + group.bytes.len() as u64);
        let header = Header { start, end, follows: self.head, synced: self.synced };
        self.head = end;
        self.unsealed = (!group.is_empty()).then_some(end);
        self.started.0 += 1;
        self.flushing = true;
        header
    }

    pub(super) fn end_group(&mut self, mut group: Group, header: &Header) {
        self.stats.groups += 1;
        self.stats.writes += group.writes;
        self.backlog.writes += std::mem::take(&mut group.writes);
        self.backlog.rows.append(&mut group.rows);
        self.backlog.bytes += header.end.0 - header.start.0;
        self.backlog.groups += 1;
        self.backlog.end = header.end;
        self.backlog.ticket = self.started;
        group.bytes.clear();
        self.spare = group;
    }
}
