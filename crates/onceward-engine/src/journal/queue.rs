//! What the journal's lock guards: the log, the usage, the waiting callers, and the positions in
//! the ring.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use onceward_core::{EngineStats, Error, ErrorKind, Result, Timestamp};

use super::cost::{CatalogSize, Cost};
use super::log::{Log, Mark};
use super::ticket::{GroupNumber, Stage, Waiters};
use super::usage::UsageTable;
use crate::format::group::{GROUP_HEADER_BYTES, GroupHeader, Position};

/// Only one woken caller in this many reports that it has resumed, which spares the others the lock.
pub(super) const RESUME_SAMPLE: u32 = if cfg!(test) { 2 } else { 8 };

/// The disk has stalled when a write, a sync or a wait for a checkpoint has lasted this long.
const STALL: Duration = Duration::from_secs(2);

/// Whether a writer thread will look at the open group without being woken. Whoever starts a sync
/// sets this to `Idle`, because that thread looks at nothing until the sync ends.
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
    pub(crate) group: GroupNumber,
    pub(crate) position: Position,
    pub(super) mark: Mark,
    /// The end of the groups that this one's header says were synced.
    pub(super) seals: Mark,
    /// Of all entries from the opening to here.
    pub(crate) cost: Cost,
}

/// A group's entries, after room for its header.
pub(super) struct GroupBytes(pub(super) Vec<u8>);

impl Default for GroupBytes {
    fn default() -> Self {
        Self(vec![0; GROUP_HEADER_BYTES])
    }
}

/// The fields that each append touches come first, so that few cache lines move between cores.
#[derive(Default)]
#[repr(C)]
pub(super) struct Queue {
    /// By [`Stage`]: whether the open group has an entry that is answered then.
    pub(super) open_needs: [bool; 2],
    pub(super) writer: Writer,
    pub(super) is_writing: bool,
    pub(super) is_syncing: bool,
    /// From the start of a close, every entry waits for its sync, because no later sync will come.
    pub(super) is_closing: bool,
    /// About how many callers were woken with their answer, and have not had a core to take it yet.
    pub(super) unresumed: u64,
    /// No record in `log` expires before this.
    pub(super) first_expiry: Option<Timestamp>,
    pub(super) open_group: GroupBytes,
    /// The last group whose write began.
    pub(super) started: GroupEnd,
    /// The ring is free before this.
    pub(super) tail: Position,
    /// Its entries after `started` are those of the open group.
    pub(super) log: Log,
    /// Of the entries that no checkpoint has finished with, and of `set_aside`.
    pub(super) cost: Cost,
    pub(super) catalog: CatalogSize,
    /// It changes with each entry, so it is here, where it needs no lock of its own.
    pub(super) usage: UsageTable,
    /// By [`Stage`].
    pub(super) waiters: [Waiters; 2],

    /// The cost of all other entries since the opening.
    pub(super) checkpointed: Cost,
    /// The cost of upkeep's running step.
    pub(super) set_aside: Cost,
    pub(super) write_began_at: Option<Instant>,
    pub(super) sync_began_at: Option<Instant>,
    /// Since when a write has waited for the next checkpoint.
    pub(super) full_since: Option<Instant>,
    /// The entries that the running checkpoint reads.
    pub(super) frozen: Option<Arc<Log>>,
    /// The memory of the last checkpoint's log, for the next.
    pub(super) spare_log: Log,
    /// The memory of the last group, for the next.
    pub(super) spare_group: Vec<u8>,
    /// The last group whose write ended.
    pub(super) written: GroupEnd,
    /// The last group whose sync somebody waits for. It is never the open one.
    pub(super) sync_wanted: GroupNumber,
    /// The last group that a sync began for. No later group may touch a sector of it.
    pub(super) sync_began: GroupEnd,
    pub(super) synced: GroupEnd,
    /// The end of the last group with entries, until a later group records that it was synced.
    pub(super) unsealed: Option<Position>,
    pub(super) stats: EngineStats,
}

impl Queue {
    pub(super) fn open_entries(&self) -> u64 {
        self.log.end().entries - self.started.mark.entries
    }

    /// The bytes of the ring that are in use, or that the open group will take.
    pub(super) fn used_bytes(&self) -> u64 {
        let open_bytes = self.open_group.0.len() - GROUP_HEADER_BYTES;
        self.started.position.0 - self.tail.0 + open_bytes as u64
    }

    pub(super) fn cost_since_opening(&self) -> Cost {
        self.checkpointed + self.cost - self.set_aside
    }

    pub(super) fn check_stall(&self) -> Result<()> {
        let sync_began_at = self.sync_began_at.filter(|_| self.is_syncing);
        let waits = [self.write_began_at, sync_began_at, self.full_since].into_iter().flatten();
        match waits.min().map(|since| since.elapsed()).filter(|waited| *waited >= STALL) {
            Some(waited) => {
                let message = format!("writes have waited {} s for the disk", waited.as_secs());
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            None => Ok(()),
        }
    }

    /// The last group that has come this far.
    pub(super) fn reached(&self, stage: Stage) -> GroupNumber {
        if stage == Stage::Written { self.written.group } else { self.synced.group }
    }

    /// Whether to write the open group. During a sync that helps only an entry that is answered
    /// without one.
    pub(super) fn can_write(&self) -> bool {
        let [needs_write, needs_sync] = self.open_needs;
        !self.is_writing && (needs_write || needs_sync && !self.is_syncing)
    }

    /// A sync never begins during a write, which may share a sector with the groups before it.
    pub(super) fn can_sync(&self) -> bool {
        !self.is_writing && !self.is_syncing && self.sync_wanted > self.synced.group
    }

    pub(super) fn has_work(&self) -> bool {
        self.can_write() || self.can_sync()
    }

    /// Whether to flush the open group now. While many callers wait for a core, those answered
    /// next would only queue behind them, and each sync takes CPU time from them all.
    pub(super) fn is_worth_flushing(&self) -> bool {
        2 * self.open_entries() >= self.unresumed
    }

    /// Whether the open group would wait unless a caller flushes it or wakes the writer.
    pub(super) fn needs_submit(&self) -> bool {
        self.can_write()
            && (self.writer == Writer::Idle
                || self.writer == Writer::Delaying && self.is_worth_flushing())
    }

    /// Closes the open group. Returns its header, and its bytes with room for that header.
    pub(super) fn begin_write(&mut self) -> (GroupHeader, Vec<u8>) {
        self.spare_group.resize(GROUP_HEADER_BYTES, 0);
        let bytes =
            std::mem::replace(&mut self.open_group.0, std::mem::take(&mut self.spare_group));
        // Groups lie end to end, but a torn write must not reach a sector that was synced.
        let follows = self.started.position;
        let shares_synced_sector = self.sync_began.position.next_sector() > follows;
        let start = if shares_synced_sector { follows.next_sector() } else { follows };
        let end = Position(start.0 + bytes.len() as u64);
        self.unsealed = (self.open_entries() > 0).then_some(end);
        self.started = GroupEnd {
            group: self.started.group.next(),
            position: end,
            mark: self.log.end(),
            seals: self.synced.mark,
            cost: self.cost_since_opening(),
        };
        if std::mem::take(&mut self.open_needs)[Stage::Synced as usize] {
            self.sync_wanted = self.started.group;
        }
        (self.is_writing, self.write_began_at) = (true, Some(Instant::now()));
        (GroupHeader { start, end, follows, synced: self.synced.position }, bytes)
    }

    pub(super) fn end_write(&mut self, bytes: Vec<u8>) {
        self.stats.groups += 1;
        self.stats.writes += self.started.mark.entries - self.written.mark.entries;
        (self.written, self.spare_group, self.write_began_at) = (self.started, bytes, None);
    }

    /// The callers whose groups have reached `stage`.
    pub(super) fn take_answered(&mut self, stage: Stage) -> Vec<Waker> {
        let (last, mut answered) = (self.reached(stage), Vec::new());
        while let Some(wakers) = self.waiters[stage as usize].take_through(last) {
            self.unresumed += u64::from(wakers.len() as u32 / RESUME_SAMPLE * RESUME_SAMPLE);
            if answered.is_empty() { answered = wakers } else { answered.extend(wakers) }
        }
        answered
    }
}
