//! Recent writes, in a ring of pre-written sectors.
//!
//! Writes gather in the open group while the group before it is being synced, so that they all
//! share one sync. The ring's space is reused after a checkpoint.

mod file;
mod flush;
mod log;
mod queue;
mod replay;
mod ticket;
mod usage;

use std::mem;
use std::sync::{Arc, OnceLock};

use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use event_listener::{Event, EventListener};
pub(crate) use file::JournalFile;
pub(crate) use log::{Change, ChangeNumber, EncodedEntry, Log, Source};
use onceward_core::error::{reworded, stopped};
use onceward_core::{EngineStats, Error, ErrorKind, Result, Ticket, Timestamp, Write};
pub(crate) use queue::GroupEnd;
use queue::Queue;
pub(crate) use replay::RingImage;
pub(crate) use ticket::{GroupNumber, Stage};
pub(crate) use usage::UsageTable;

use crate::base::config::Durability;
use crate::base::fault::{broken, ensure};
use crate::base::sync::{AtomicU64, Condvar, Mutex, MutexGuard};
use crate::base::telemetry;
use crate::format::group::{Position, Ring};
use crate::fs::SECTOR_BYTES;

/// Room for the padding before and after a group, an empty group, and the rest of the tail's sector.
const SLACK_BYTES: u64 = 4 * SECTOR_BYTES;

/// An entry that is in the open group.
#[derive(Clone, Copy)]
pub(crate) struct Appended {
    pub(crate) ticket: Ticket,
    pub(crate) number: ChangeNumber,
    /// Whether the caller must [`submit`](Journal::submit), once it holds no lock.
    pub(crate) needs_submit: bool,
}

pub(crate) struct Journal {
    file: JournalFile,
    ring: Ring,
    durability: Durability,
    queue: CachePadded<Mutex<Queue>>,
    /// By [`Stage`], a copy of the last group that has reached it. Readers check it without the lock.
    reached: CachePadded<[AtomicU64; 2]>,
    work_for_writer: Condvar,
    /// Notified at the end of each write and each sync.
    flush_ended: Condvar,
    /// Linux reports a failed write-back to one caller only, so syncs must not overlap.
    sync_turn: Mutex<()>,
    stop_cause: OnceLock<Error>,
    stopped: Event,
    /// Wakes the upkeep thread when the ring needs a checkpoint, or the store stops.
    wake_upkeep: Sender<()>,
}

/// The journal's lock, for any number of entries that are encoded already.
pub(crate) struct Appending<'a> {
    journal: &'a Journal,
    queue: MutexGuard<'a, Queue>,
}

impl Appending<'_> {
    pub(crate) fn usage(&mut self) -> &mut UsageTable {
        &mut self.queue.usage
    }

    /// Adds an entry to the open group, unless the ring is full. `may_be_unsynced` is
    /// [`Swap::may_be_unsynced`](onceward_core::Swap::may_be_unsynced).
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        entry: &EncodedEntry<'_>,
        may_be_unsynced: bool,
    ) -> Result<Option<Appended>> {
        let (Self { journal, queue }, bytes) = (self, entry.bytes.len() as u64);
        journal.check()?;
        if bytes + SLACK_BYTES > journal.ring.capacity / 2 {
            return Err(too_large(bytes));
        }
        if !journal.fits(queue, bytes) {
            return Ok(None);
        }
        queue.open_group.0.extend_from_slice(entry.bytes);
        let number = queue.log.push(entry);
        if let Some(expires_at) = entry.change.and_then(Change::ends_at) {
            queue.first_expiry = Some(queue.first_expiry.unwrap_or(expires_at).min(expires_at));
        }
        let stage = match journal.durability {
            _ if queue.is_closing => Stage::Synced,
            Durability::Relaxed(_) => Stage::Written,
            Durability::ClaimsSynced if may_be_unsynced => Stage::Written,
            Durability::ClaimsSynced | Durability::Synced => Stage::Synced,
        };
        queue.open_needs[stage as usize] = true;
        let ticket = queue.started.group.next().ticket(stage);
        Ok(Some(Appended { ticket, number, needs_submit: queue.needs_submit() }))
    }

    /// Adds an entry for the next checkpoint only, and not for the ring. Recovery uses it.
    pub(crate) fn restore(&mut self, entry: &EncodedEntry<'_>) -> Appended {
        let number = self.queue.log.push(entry);
        self.queue.started.mark = self.queue.log.end();
        self.queue.written = self.queue.started;
        Appended { ticket: Ticket::default(), number, needs_submit: false }
    }
}

#[cold]
fn too_large(bytes: u64) -> Error {
    let message = format!("a write of {bytes} bytes is too large for this store's journal");
    Error::new(ErrorKind::TooLarge, message)
}

impl Journal {
    pub(crate) fn new(
        file: JournalFile,
        ring: Ring,
        usage: UsageTable,
        durability: Durability,
        wake_upkeep: Sender<()>,
    ) -> Self {
        Self {
            file,
            ring,
            durability,
            queue: Mutex::new(Queue { usage, ..Queue::default() }).into(),
            reached: [AtomicU64::new(0), AtomicU64::new(0)].into(),
            work_for_writer: Condvar::new(),
            flush_ended: Condvar::new(),
            sync_turn: Mutex::new(()),
            stop_cause: OnceLock::new(),
            stopped: Event::new(),
            wake_upkeep,
        }
    }

    pub(crate) fn file(&self) -> &JournalFile {
        &self.file
    }

    #[inline]
    pub(crate) fn lock(&self) -> Appending<'_> {
        Appending { journal: self, queue: self.queue.lock() }
    }

    fn fits(&self, queue: &Queue, bytes: u64) -> bool {
        queue.used_bytes() + bytes + SLACK_BYTES <= self.ring.capacity
    }

    pub(crate) fn has_room(&self, bytes: u64) -> bool {
        self.fits(&self.queue.lock(), bytes)
    }

    /// Decodes a write that has not been checkpointed.
    pub(crate) fn read(&self, number: ChangeNumber) -> Result<Write> {
        let queue = self.queue.lock();
        let read = queue.log.read(number).or_else(|| queue.frozen.as_ref()?.read(number));
        drop(queue);
        read.unwrap_or_else(|| Err(broken("a recent key's write is in the log")))
            .map_err(|error| self.stop(error))
    }

    fn is_checkpoint_due(&self, queue: &Queue) -> bool {
        queue.written.position.0 - queue.tail.0 >= self.ring.capacity / 4
    }

    pub(crate) fn backlog(&self) -> Backlog {
        let queue = self.queue.lock();
        Backlog {
            bytes: queue.written.position.0 - queue.tail.0,
            fills_the_ring: self.is_checkpoint_due(&queue),
            first_expiry: queue.first_expiry.unwrap_or(Timestamp::NEVER),
        }
    }

    /// Sets the written entries aside for a checkpoint, and says where they end. They can
    /// still be [read](Self::read) until they are [released](Self::release).
    pub(crate) fn freeze(&self) -> (Arc<Log>, GroupEnd) {
        let queue = &mut *self.queue.lock();
        let frozen = queue.log.take_before(queue.written.mark, mem::take(&mut queue.spare_log));
        queue.first_expiry = queue.log.first_expiry();
        (queue.frozen.insert(frozen.into()).clone(), queue.written)
    }

    /// The frozen changes whose next write is safely in the ring, in order. That write is synced, and
    /// so is a later group that says so, which keeps rot in it from being taken for a torn write.
    pub(crate) fn replaced_in_frozen(&self) -> Vec<ChangeNumber> {
        let queue = self.queue.lock();
        let mut replaced = queue.log.earlier_changes_replaced_before(queue.synced.seals);
        drop(queue);
        replaced.sort_unstable();
        replaced
    }

    pub(crate) fn release(&self, frozen: Arc<Log>) {
        self.queue.lock().frozen = None;
        let spare = Arc::into_inner(frozen).map(Log::cleared).unwrap_or_default();
        self.queue.lock().spare_log = spare;
    }

    /// Notes a commit of the catalog in the header, and then frees the ring up to its cut.
    pub(crate) fn recycle(&self, commit: u64, cut: Position) -> Result<()> {
        self.file.write_header(commit, self.ring)?;
        let took = self.sync_file()?;
        let mut queue = self.queue.lock();
        queue.stats.count_sync(took);
        ensure(
            (queue.tail..=queue.written.position).contains(&cut),
            "a cut lies among written groups",
        )?;
        queue.tail = cut;
        queue.stats.checkpoints += 1;
        Ok(())
    }

    pub(crate) fn begin_close(&self) {
        self.queue.lock().is_closing = true;
    }

    /// Fails once the store has stopped.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.stop_cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Stops the store: it takes no more writes, and every waiter fails. Returns the error that
    /// callers now get.
    pub(crate) fn stop(&self, cause: Error) -> Error {
        let mut queue = self.queue.lock();
        let is_new_fault = self.stop_cause.get().is_none() && cause.kind() != ErrorKind::Closed;
        let message = format!("the store stopped and must be reopened: {cause}");
        let cause = if is_new_fault { stopped(reworded(cause, message)) } else { cause };
        let cause = self.stop_cause.get_or_init(|| cause);
        let mut waiters = queue.waiters.iter_mut().flat_map(|it| it.take_all()).collect();
        self.work_for_writer.notify_all();
        self.flush_ended.notify_all();
        drop(queue);
        if is_new_fault {
            telemetry::stopped(cause);
        }
        let _ = self.wake_upkeep.try_send(());
        self.stopped.notify(usize::MAX);
        flush::wake_all(&mut waiters);
        cause.clone()
    }

    pub(crate) fn listen_for_stop(&self) -> EventListener {
        self.stopped.listen()
    }

    pub(crate) fn stats(&self) -> EngineStats {
        let queue = self.queue.lock();
        EngineStats { checkpoint_lag_bytes: queue.started.position.0 - queue.tail.0, ..queue.stats }
    }
}

/// The written entries that wait for a checkpoint.
pub(crate) struct Backlog {
    /// What they take of the ring.
    pub(crate) bytes: u64,
    /// Whether a checkpoint must start now, to end before the ring is full.
    pub(crate) fills_the_ring: bool,
    pub(crate) first_expiry: Timestamp,
}
