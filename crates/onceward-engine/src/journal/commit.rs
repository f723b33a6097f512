//! Group commit: writes gather in the open group while the one before it is being synced.

use std::cell::Cell;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Instant;

use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use event_listener::{Event, EventListener};
use onceward_core::{Caller, EngineStats, Error, ErrorKind, Result, codec};

use super::file::{JournalFile, Ring};
use super::group::{HEADER_BYTES, Header, Position};
use crate::change::Change;
use crate::config::Durability;
use crate::fs::SECTOR_BYTES;
use crate::sync::{AtomicU64, Condvar, Mutex, MutexGuard, wait};
use crate::telemetry;

/// Room for the padding before and after a group, a seal, and the rest of the tail's sector.
const SLACK_BYTES: u64 = 4 * SECTOR_BYTES;

thread_local! {
    /// Set while a failure wakes its waiters, which it does with the engine's locks held.
    pub(crate) static STOPPING: Cell<bool> = const { Cell::new(false) };
}

/// Numbers the groups. A write is durable once its ticket is acknowledged; the default always is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// Acknowledged changes that the archive does not have yet.
#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) changes: Vec<Arc<Change>>,
    pub(crate) bytes: u64,
    pub(crate) groups: u64,
    pub(crate) end: Position,
    pub(crate) ticket: Ticket,
}

#[derive(Default)]
struct Group {
    bytes: Vec<u8>,
    changes: Vec<Arc<Change>>,
}

#[derive(Default)]
struct Queue {
    open: Group,
    /// The buffers of the last group, for the next.
    spare: Group,
    open_waiters: Vec<Waker>,
    flushing_waiters: Vec<Waker>,
    /// The ticket of the last group whose flush began.
    started: Ticket,
    flushing: bool,
    /// Whether the writer thread is awake or was told to wake.
    writer_active: bool,
    /// The end of the last group whose flush began.
    head: Position,
    /// The head when the last sync began. No later group may touch a sector before it.
    sync_began: Position,
    synced: Position,
    /// The end of the last group with entries, until a group behind it vouches for its sync.
    unsealed: Option<Position>,
    /// The archive has everything before it.
    tail: Position,
    backlog: Backlog,
    stats: EngineStats,
}

pub(crate) struct Journal {
    file: JournalFile,
    ring: Ring,
    durability: Durability,
    queue: CachePadded<Mutex<Queue>>,
    acknowledged: CachePadded<AtomicU64>,
    work_for_writer: Condvar,
    flush_ended: Condvar,
    /// Linux reports a failed write-back to one caller only, so syncs must not overlap.
    sync_turn: Mutex<()>,
    stop_cause: OnceLock<Error>,
    stopped: Event,
    checkpointer: Sender<()>,
}

impl Journal {
    pub(crate) fn new(
        file: JournalFile,
        ring: Ring,
        durability: Durability,
        checkpointer: Sender<()>,
    ) -> Self {
        Self {
            file,
            ring,
            durability,
            queue: CachePadded::default(),
            acknowledged: CachePadded::new(AtomicU64::new(0)),
            work_for_writer: Condvar::new(),
            flush_ended: Condvar::new(),
            sync_turn: Mutex::new(()),
            stop_cause: OnceLock::new(),
            stopped: Event::new(),
            checkpointer,
        }
    }

    pub(crate) fn check_header(&self) -> Result<()> {
        JournalFile::read_header(&self.file.file).map(drop)
    }

    /// Adds a change to the open group, unless the ring is full. The caller must then `submit`.
    pub(crate) fn append(&self, change: &Arc<Change>) -> Result<Option<Ticket>> {
        let bytes = change.entry.bytes_bound();
        if bytes + SLACK_BYTES > self.ring.capacity / 2 {
            let message = format!("a write of {bytes} bytes is too large for this store's journal");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let mut queue = self.queue.lock();
        self.check()?;
        if !self.fits(&queue, bytes) {
            return Ok(None);
        }
        if queue.open.bytes.is_empty() {
            queue.open.bytes.resize(HEADER_BYTES, 0);
        }
        codec::encode_into(&change.entry, &mut queue.open.bytes);
        queue.open.changes.push(change.clone());
        Ok(Some(Ticket(queue.started.0 + 1)))
    }

    fn fits(&self, queue: &Queue, bytes: u64) -> bool {
        queue.head.0 - queue.tail.0 + queue.open.bytes.len() as u64 + bytes + SLACK_BYTES
            <= self.ring.capacity
    }

    pub(crate) fn has_room(&self, bytes: u64) -> bool {
        self.fits(&self.queue.lock(), bytes)
    }

    /// Sees to it that the open group is flushed. A blocking caller that finds the journal idle
    /// does it itself, which saves two thread switches.
    pub(crate) fn submit(&self, caller: Caller) {
        let mut queue = self.queue.lock();
        if queue.flushing || queue.writer_active || queue.open.changes.is_empty() {
            return;
        }
        match caller {
            Caller::Blocking => self.flush(queue),
            Caller::Async => self.wake_writer(&mut queue),
        }
    }

    fn wake_writer(&self, queue: &mut Queue) {
        queue.writer_active = true;
        self.work_for_writer.notify_one();
    }

    /// The writer thread's loop. It returns when the journal stops.
    pub(crate) fn run_writer(&self) {
        let mut queue = self.queue.lock();
        while self.check().is_ok() {
            queue.writer_active = !queue.flushing && !queue.open.changes.is_empty();
            if queue.writer_active {
                self.flush(queue);
                queue = self.queue.lock();
            } else {
                queue = wait(&self.work_for_writer, queue);
            }
        }
    }

    /// Writes the open group, syncs it unless relaxed, and wakes its waiters. No other flush may
    /// be under way.
    fn flush(&self, mut guard: MutexGuard<'_, Queue>) {
        if self.check().is_err() {
            return;
        }
        let queue = &mut *guard;
        let mut group = mem::replace(&mut queue.open, mem::take(&mut queue.spare));
        mem::swap(&mut queue.open_waiters, &mut queue.flushing_waiters);
        let header = queue.begin_group(&mut group);
        let ticket = queue.started;
        drop(guard);

        if let Err(error) = self.write(&header, &mut group.bytes) {
            self.stop(error);
        }
        telemetry::group_written(group.changes.len());

        let mut queue = self.queue.lock();
        queue.flushing = false;
        self.flush_ended.notify_all();
        if self.check().is_err() {
            return;
        }
        self.acknowledged.store(ticket.0, Ordering::Release);
        queue.end_group(group, &header);
        if queue.head.0 - queue.tail.0 >= self.ring.capacity / 4 {
            let _ = self.checkpointer.try_send(());
        }
        if !queue.open.changes.is_empty() && !queue.writer_active {
            self.wake_writer(&mut queue);
        }
        let waiters = mem::take(&mut queue.flushing_waiters);
        drop(queue);
        waiters.into_iter().for_each(Waker::wake);
    }

    fn write(&self, header: &Header, bytes: &mut Vec<u8>) -> Result<()> {
        header.write(self.ring.salt, bytes);
        if self.durability != Durability::Synced {
            return self.file.write_group(self.ring, header.start, bytes);
        }
        // Whole sectors, so that the kernel need not read the old ones first.
        bytes.resize((header.end.next_sector().0 - header.start.0) as usize, 0);
        self.file.write_group(self.ring, header.start, bytes)?;
        self.sync_through(header.end)
    }

    /// Syncs the file, which holds all groups up to `written`. A failed sync is never retried.
    fn sync_through(&self, written: Position) -> Result<()> {
        let _turn = self.sync_turn.lock();
        self.check()?;
        let began = Instant::now();
        self.file.file.sync().map_err(|error| self.stop(error))?;
        let took = began.elapsed();
        telemetry::synced(took);
        let mut queue = self.queue.lock();
        queue.synced = queue.synced.max(written);
        queue.stats.syncs += 1;
        queue.stats.sync_time += took;
        Ok(())
    }

    /// Blocks until all that was appended is acknowledged.
    pub(crate) fn drain(&self) -> Result<()> {
        let mut queue = self.queue.lock();
        let last = Ticket(queue.started.0 + u64::from(!queue.open.changes.is_empty()));
        while !self.is_acknowledged(last) {
            self.check()?;
            if queue.flushing {
                queue = wait(&self.flush_ended, queue);
            } else {
                self.flush(queue);
                queue = self.queue.lock();
            }
        }
        self.check()
    }

    /// Syncs what relaxed mode has only written.
    pub(crate) fn sync(&self) -> Result<()> {
        let mut queue = self.queue.lock();
        let (written, last) = (queue.head, queue.started);
        if queue.synced >= written {
            return Ok(());
        }
        queue.sync_began = written;
        while !self.is_acknowledged(last) {
            self.check()?;
            queue = wait(&self.flush_ended, queue);
        }
        drop(queue);
        self.sync_through(written)
    }

    /// Follows the last group with an empty one, so that rot in it is not taken for a torn write.
    pub(crate) fn seal(&self) {
        let queue = self.queue.lock();
        if !queue.flushing && queue.unsealed.is_some_and(|end| end <= queue.synced) {
            self.flush(queue);
        }
    }

    fn is_acknowledged(&self, ticket: Ticket) -> bool {
        self.acknowledged.load(Ordering::Acquire) >= ticket.0
    }

    /// Resolves once the ticket's group is durable, or the journal has stopped without it.
    pub(crate) fn durable(
        self: &Arc<Self>,
        ticket: Ticket,
    ) -> impl Future<Output = Result<()>> + use<> {
        let journal = (!self.is_acknowledged(ticket)).then(|| self.clone());
        let mut registered: Option<Waker> = None;
        std::future::poll_fn(move |context| {
            let Some(journal) = journal.as_ref().filter(|journal| !journal.is_acknowledged(ticket))
            else {
                return Poll::Ready(Ok(()));
            };
            let mut queue = journal.queue.lock();
            if journal.is_acknowledged(ticket) {
                return Poll::Ready(Ok(()));
            }
            journal.check()?;
            if !registered.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
                let waiters = if ticket > queue.started {
                    &mut queue.open_waiters
                } else {
                    &mut queue.flushing_waiters
                };
                waiters.push(context.waker().clone());
                drop(queue);
                registered = Some(context.waker().clone());
            }
            Poll::Pending
        })
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.queue.lock().backlog.changes.is_empty()
    }

    /// Whether enough waits in the ring to be worth a checkpoint now.
    pub(crate) fn wants_checkpoint(&self) -> bool {
        let queue = self.queue.lock();
        queue.backlog.end.0 - queue.tail.0 >= self.ring.capacity / 4
    }

    pub(crate) fn take_backlog(&self) -> Backlog {
        let backlog = &mut self.queue.lock().backlog;
        Backlog {
            changes: mem::take(&mut backlog.changes),
            bytes: mem::take(&mut backlog.bytes),
            groups: mem::take(&mut backlog.groups),
            ..*backlog
        }
    }

    /// Notes a committed checkpoint in the header, then frees the ring up to its cut.
    pub(crate) fn recycle(&self, checkpoint: u64, cut: Position) -> Result<()> {
        self.file.write_header(checkpoint, self.ring)?;
        self.sync_through(Position::default())?;
        let mut queue = self.queue.lock();
        queue.tail = cut;
        queue.stats.checkpoints += 1;
        Ok(())
    }

    /// Fails once the journal has stopped.
    pub(crate) fn check(&self) -> Result<()> {
        self.stop_cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Takes no more writes, and fails every waiter. Returns the error that callers now get.
    pub(crate) fn stop(&self, cause: Error) -> Error {
        let mut queue = self.queue.lock();
        let cause = self.stop_cause.get_or_init(|| {
            if cause.kind() == ErrorKind::Closed {
                return cause;
            }
            telemetry::stopped(&cause);
            Error::new(cause.kind(), format!("the store stopped and must be reopened: {cause}"))
        });
        let waiters = [mem::take(&mut queue.flushing_waiters), mem::take(&mut queue.open_waiters)];
        self.work_for_writer.notify_all();
        drop(queue);
        let _ = self.checkpointer.try_send(());
        let nested = STOPPING.replace(true);
        self.stopped.notify(usize::MAX);
        waiters.into_iter().flatten().for_each(Waker::wake);
        STOPPING.set(nested);
        cause.clone()
    }

    /// After `stop`, waits until no thread touches the file any more.
    pub(crate) fn quiesce(&self) {
        let mut queue = self.queue.lock();
        while queue.flushing {
            queue = wait(&self.flush_ended, queue);
        }
        drop(queue);
        drop(self.sync_turn.lock());
    }

    pub(crate) fn listen_for_stop(&self) -> EventListener {
        self.stopped.listen()
    }

    pub(crate) fn stats(&self) -> EngineStats {
        let queue = self.queue.lock();
        EngineStats { checkpoint_lag_bytes: queue.head.0 - queue.tail.0, ..queue.stats }
    }

    pub(crate) fn allocated(&self) -> Result<u64> {
        self.file.file.allocated()
    }
}

impl Queue {
    fn begin_group(&mut self, group: &mut Group) -> Header {
        group.bytes.resize(group.bytes.len().max(HEADER_BYTES), 0);
        // Relaxed groups lie end to end, but a torn write must not reach a sector that was synced.
        let shares_synced_sector = self.sync_began.max(self.synced).next_sector() > self.head;
        let start = if shares_synced_sector { self.head.next_sector() } else { self.head };
        let end = Position(start.0 + group.bytes.len() as u64);
        let header = Header { start, end, follows: self.head, synced: self.synced };
        self.head = end;
        self.unsealed = (!group.changes.is_empty()).then_some(end);
        self.started.0 += 1;
        self.flushing = true;
        header
    }

    fn end_group(&mut self, mut group: Group, header: &Header) {
        self.stats.groups += 1;
        self.stats.writes += group.changes.len() as u64;
        self.backlog.changes.append(&mut group.changes);
        self.backlog.bytes += header.end.0 - header.start.0;
        self.backlog.groups += 1;
        self.backlog.end = header.end;
        self.backlog.ticket = self.started;
        group.bytes.clear();
        self.spare = group;
    }
}
