//! Group commit: writes gather in the open group while the one before it is being synced.

use std::cell::Cell;
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use event_listener::{Event, EventListener};
use onceward_core::callback::contain;
use onceward_core::error::{reworded, stopped};
use onceward_core::{Caller, EngineStats, Error, ErrorKind, Result, Ticket, Wait};

use super::entry::NewEntry;
use super::file::{JournalFile, Ring};
use super::group::{Header, Position};
use super::queue::{Backlog, Queue, Writer};
use crate::config::Durability;
use crate::fs::SECTOR_BYTES;
use crate::sync::{AtomicU64, Condvar, Mutex, MutexGuard, wait, wait_for};
use crate::telemetry;

/// Room for the padding before and after a group, a seal, and the rest of the tail's sector.
const SLACK_BYTES: u64 = 4 * SECTOR_BYTES;

/// The longest that a group waits for callers who were answered before it.
const LINGER_MAX: Duration = Duration::from_millis(1);

thread_local! {
    /// Set while a failure wakes its waiters, which it does with the engine's locks held.
    pub(crate) static STOPPING: Cell<bool> = const { Cell::new(false) };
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

    /// Adds an entry to the open group, unless the ring is full. The caller must then `submit`.
    pub(crate) fn append(&self, entry: &NewEntry<'_>) -> Result<Option<Ticket>> {
        let bytes = entry.bytes_bound();
        if bytes + SLACK_BYTES > self.ring.capacity / 2 {
            let message = format!("a write of {bytes} bytes is too large for this store's journal");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let mut queue = self.queue.lock();
        self.check()?;
        if !self.fits(&queue, bytes) {
            return Ok(None);
        }
        queue.open.push(entry);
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
        let queue = self.queue.lock();
        if queue.flushing || queue.open.is_empty() {
            return;
        }
        match (queue.writer, caller, queue.is_ripe()) {
            (Writer::Active, ..) | (Writer::Lingering, _, false) => {}
            (Writer::Idle, Caller::Blocking, true) => self.flush(queue),
            _ => self.wake_writer(queue),
        }
    }

    /// Unlocks first, or parking_lot would hand the lock to the writer while it is still asleep, and
    /// every caller would wait until it gets a core.
    fn wake_writer(&self, mut queue: MutexGuard<'_, Queue>) {
        queue.writer = Writer::Active;
        drop(queue);
        self.work_for_writer.notify_one();
    }

    /// The writer thread's loop. It returns when the journal stops.
    pub(crate) fn run_writer(&self) {
        let mut queue = self.queue.lock();
        while self.check().is_ok() {
            if queue.flushing || queue.open.is_empty() {
                queue.writer = Writer::Idle;
                queue = wait(&self.work_for_writer, queue);
            } else if queue.is_ripe() {
                queue.writer = Writer::Active;
                self.flush(queue);
                queue = self.queue.lock();
            } else {
                queue.writer = Writer::Lingering;
                let timed_out;
                (queue, timed_out) = wait_for(&self.work_for_writer, queue, LINGER_MAX);
                if timed_out {
                    // Their futures were dropped, or their executor is stuck.
                    queue.unresumed = 0;
                }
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
        telemetry::group_written(group.writes as usize);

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
        queue.unresumed += queue.flushing_waiters.len() as u64;
        let room = Vec::with_capacity(queue.flushing_waiters.len());
        let waiters = mem::replace(&mut queue.flushing_waiters, room);
        if !queue.open.is_empty() && queue.writer != Writer::Active {
            self.wake_writer(queue);
        } else {
            drop(queue);
        }
        waiters.into_iter().for_each(|waker| contain(|| waker.wake()));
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
        let last = Ticket(queue.started.0 + u64::from(!queue.open.is_empty()));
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

    /// Is ready once the ticket's group is durable, or the journal has stopped without it.
    pub(crate) fn poll_durable(&self, wait: &mut Wait, context: &Context<'_>) -> Poll<Result<()>> {
        if wait.seat.is_none() && self.is_acknowledged(wait.ticket) {
            return Poll::Ready(Ok(()));
        }
        let mut queue = self.queue.lock();
        if self.is_acknowledged(wait.ticket) {
            if wait.seat.take().is_some() {
                queue.unresumed = queue.unresumed.saturating_sub(1);
                if queue.writer == Writer::Lingering && queue.is_ripe() {
                    self.wake_writer(queue);
                }
            }
            return Poll::Ready(Ok(()));
        }
        self.check()?;
        let is_open = wait.ticket > queue.started;
        let waiters = if is_open { &mut queue.open_waiters } else { &mut queue.flushing_waiters };
        match wait.seat {
            Some(seat) if waiters[seat as usize].will_wake(context.waker()) => {}
            // The old waker keeps its seat: dropping it could run any code under this lock.
            _ => {
                wait.seat = Some(waiters.len() as u32);
                waiters.push(context.waker().clone());
            }
        }
        Poll::Pending
    }

    pub(crate) fn has_backlog(&self) -> bool {
        self.queue.lock().backlog.writes > 0
    }

    /// Whether enough waits in the ring to be worth a checkpoint now.
    pub(crate) fn wants_checkpoint(&self) -> bool {
        let queue = self.queue.lock();
        queue.backlog.end.0 - queue.tail.0 >= self.ring.capacity / 4
    }

    pub(crate) fn take_backlog(&self) -> Backlog {
        let backlog = &mut self.queue.lock().backlog;
        Backlog {
            writes: mem::take(&mut backlog.writes),
            rows: mem::take(&mut backlog.rows),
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
            let message = format!("the store stopped and must be reopened: {cause}");
            stopped(reworded(cause, message))
        });
        let waiters = [mem::take(&mut queue.flushing_waiters), mem::take(&mut queue.open_waiters)];
        self.work_for_writer.notify_all();
        drop(queue);
        let _ = self.checkpointer.try_send(());
        let nested = STOPPING.replace(true);
        self.stopped.notify(usize::MAX);
        waiters.into_iter().flatten().for_each(|waker| contain(|| waker.wake()));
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
