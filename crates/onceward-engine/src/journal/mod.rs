//! Recent writes, in a ring of pre-written sectors.
//!
//! Writes gather in the open group while the group before it is being synced, so that they all
//! share one sync. The ring's space is reused after a checkpoint.

mod cost;
mod file;
mod flush;
mod log;
mod queue;
mod replay;
mod room;
mod ticket;
mod usage;
mod zeroing;

use std::mem;
use std::sync::{Arc, OnceLock};

pub(crate) use cost::{CatalogSize, Cost, Demand, Priority};
use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use event_listener::{Event, EventListener};
pub(crate) use file::JournalFile;
pub(crate) use log::{Change, ChangeNumber, EncodedEntry, Expired, Log, Source};
use onceward_core::error::{reworded, stopped};
use onceward_core::{EngineStats, Error, ErrorKind, Result, Ticket, Timestamp, Write};
pub(crate) use queue::GroupEnd;
use queue::Queue;
pub(crate) use replay::RingImage;
pub(crate) use room::Shortage;
pub(crate) use ticket::{GroupNumber, Stage};
pub(crate) use usage::UsageTable;
pub(crate) use zeroing::Zeroing;

use crate::base::config::Durability;
use crate::base::fault::{broken, ensure};
use crate::base::sync::{AtomicU64, Condvar, Mutex, MutexGuard};
use crate::base::telemetry;
use crate::format::group::{Position, Ring};
use crate::fs::Reserve;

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
    reserve: Arc<Reserve>,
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

    /// Adds an entry to the open group, unless there is no room. `may_be_unsynced` is
    /// [`Swap::may_be_unsynced`](onceward_core::Swap::may_be_unsynced).
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        entry: &EncodedEntry<'_>,
        may_be_unsynced: bool,
    ) -> Result<Option<Appended>> {
        let (Self { journal, queue }, bytes) = (self, entry.bytes.len() as u64);
        journal.check()?;
        if bytes > journal.entry_bytes_max() {
            return Err(too_large(bytes));
        }
        if !journal.take_room(queue, entry.demand) {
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
        self.queue.cost = self.queue.cost + entry.demand.cost;
        self.restored(number)
    }

    /// Gives a number to a claim that recovery found in the catalog. The log must be empty.
    pub(crate) fn adopt(&mut self) -> Result<Appended> {
        let number = self.queue.log.skip_number();
        Ok(self.restored(number.ok_or_else(|| broken("claims are adopted before any write"))?))
    }

    fn restored(&mut self, number: ChangeNumber) -> Appended {
        let queue = &mut *self.queue;
        (queue.started.mark, queue.started.cost) = (queue.log.end(), queue.cost_since_opening());
        queue.written = queue.started;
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
        (durability, reserve): (Durability, Arc<Reserve>),
        wake_upkeep: Sender<()>,
    ) -> Self {
        Self {
            file,
            ring,
            durability,
            reserve,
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

    /// Decodes a write that has not been checkpointed.
    pub(crate) fn read(&self, number: ChangeNumber) -> Result<Write> {
        let queue = self.queue.lock();
        let read = queue.log.read(number).or_else(|| queue.frozen.as_ref()?.read(number));
        drop(queue);
        read.unwrap_or_else(|| Err(broken("a recent key's write is in the log")))
            .map_err(|error| self.stop(error))
    }

    pub(crate) fn backlog(&self) -> Backlog {
        let queue = self.queue.lock();
        Backlog {
            bytes: queue.written.position.0 - queue.tail.0,
            record_bytes: queue.log.record_bytes(),
            is_due: self.is_checkpoint_due(&queue),
            first_expiry: queue.first_expiry.unwrap_or(Timestamp::NEVER),
        }
    }

    /// How many writes since the opening have erased something.
    pub(crate) fn erasures(&self) -> u64 {
        self.queue.lock().cost_since_opening().erasures
    }

    /// The written records in the log that have expired since the last call.
    pub(crate) fn sweep(&self, now: Timestamp) -> Result<Vec<Expired>> {
        let queue = &mut *self.queue.lock();
        // A read of a freed key waits for nothing, so its last write must need no wait.
        let is_relaxed = matches!(self.durability, Durability::Relaxed(_));
        let mark = if is_relaxed { queue.written.mark } else { queue.synced.mark };
        let expired = queue.log.sweep(mark, now);
        queue.first_expiry = queue.log.first_expiry();
        expired
    }

    /// Gives back the memory that a burst of writes has left.
    pub(crate) fn shrink(&self) {
        let mut queue = self.queue.lock();
        let spares = (mem::take(&mut queue.spare_log), mem::take(&mut queue.spare_group));
        queue.log.shrink();
        queue.open_group.0.shrink_to(64 << 10);
        drop((queue, spares));
    }

    /// Fails while writes wait unusually long for the disk.
    pub(crate) fn check_stall(&self) -> Result<()> {
        self.queue.lock().check_stall()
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

    pub(crate) fn release(&self, frozen: Arc<Log>, end: GroupEnd) {
        let mut queue = self.queue.lock();
        queue.cost = queue.cost - (end.cost - queue.checkpointed);
        (queue.checkpointed, queue.frozen, queue.full_since) = (end.cost, None, None);
        drop(queue);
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
    /// What their records take.
    pub(crate) record_bytes: u64,
    /// Whether a checkpoint must start now.
    pub(crate) is_due: bool,
    pub(crate) first_expiry: Timestamp,
}
