//! Recent writes, in a ring of pre-written sectors.
//!
//! Writes gather in the open group while the group before it is being synced, so that they all
//! share one sync. The ring's space is reused after a checkpoint.

mod file;
mod log;
mod queue;
mod replay;

use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use event_listener::{Event, EventListener};
pub(crate) use file::JournalFile;
pub(crate) use log::{Change, ChangeNumber, Log, Source};
use onceward_core::callback::contain;
use onceward_core::error::{reworded, stopped};
use onceward_core::{
    Caller, EngineStats, Error, ErrorKind, Result, Ticket, Timestamp, Wait, Write,
};
pub(crate) use queue::GroupEnd;
use queue::{Queue, RESUME_SAMPLE, Writer};
pub(crate) use replay::RingImage;

use crate::base::config::Durability;
use crate::base::fault::{broken, catch_panic, ensure};
use crate::base::sync::{AtomicU64, Condvar, Mutex, MutexGuard, wait, wait_for};
use crate::base::telemetry;
use crate::format::entry::NewEntry;
use crate::format::group::{GroupHeader, Position, Ring};
use crate::format::hash::KeyHash;
use crate::fs::SECTOR_BYTES;

/// Room for the padding before and after a group, an empty group, and the rest of the tail's sector.
const SLACK_BYTES: u64 = 4 * SECTOR_BYTES;
/// The longest that a group waits for callers who were answered before it.
const DELAY_MAX: Duration = Duration::from_millis(1);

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
    /// A copy of the queue's acknowledged ticket, which readers check without the lock.
    acknowledged: CachePadded<AtomicU64>,
    work_for_writer: Condvar,
    flush_ended: Condvar,
    /// Linux reports a failed write-back to one caller only, so syncs must not overlap.
    sync_turn: Mutex<()>,
    stop_cause: OnceLock<Error>,
    stopped: Event,
    /// Wakes the upkeep thread when the ring needs a checkpoint, or the store stops.
    wake_upkeep: Sender<()>,
}

impl Journal {
    pub(crate) fn new(
        file: JournalFile,
        ring: Ring,
        durability: Durability,
        wake_upkeep: Sender<()>,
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
            wake_upkeep,
        }
    }

    pub(crate) fn file(&self) -> &JournalFile {
        &self.file
    }

    /// Adds an entry to the open group, unless the ring is full. See [`Log::push`] for `key`.
    pub(crate) fn append(
        &self,
        entry: &NewEntry<'_>,
        key: Option<(KeyHash, Source)>,
    ) -> Result<Option<Appended>> {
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
        let number = queue.log.push(entry, key);
        if let Some(record) = entry.write.and_then(Write::record).filter(|record| !record.is_open())
        {
            queue.first_expiry =
                Some(record.expires_at().min(queue.first_expiry.unwrap_or(Timestamp::NEVER)));
        }
        let ticket = Ticket(queue.started.ticket.0 + 1);
        Ok(Some(Appended { ticket, number, needs_submit: queue.needs_submit() }))
    }

    /// Adds an entry for the next checkpoint only, and not for the ring. Recovery uses it.
    pub(crate) fn restore(&self, entry: &NewEntry<'_>, key: Option<(KeyHash, Source)>) -> Appended {
        let mut queue = self.queue.lock();
        let number = queue.log.push(entry, key);
        queue.started.mark = queue.log.end();
        queue.acknowledged = queue.started;
        Appended { ticket: Ticket::default(), number, needs_submit: false }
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

    /// Sees to it that the open group is flushed. A blocking caller that finds the journal idle
    /// does it itself, which saves two thread switches.
    pub(crate) fn submit(&self, caller: Caller) {
        let queue = self.queue.lock();
        if !queue.needs_submit() {
            return;
        }
        if caller == Caller::Blocking && queue.writer == Writer::Idle && queue.is_worth_flushing() {
            self.flush(queue);
        } else {
            self.wake_writer(queue);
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
            if queue.is_flushing || queue.open_entries() == 0 {
                queue.writer = Writer::Idle;
                queue = wait(&self.work_for_writer, queue);
            } else if queue.is_worth_flushing() {
                queue.writer = Writer::Active;
                self.flush(queue);
                queue = self.queue.lock();
            } else {
                queue.writer = Writer::Delaying;
                let timed_out;
                (queue, timed_out) = wait_for(&self.work_for_writer, queue, DELAY_MAX);
                if timed_out {
                    // Their futures were dropped, or their executor is stuck.
                    queue.unresumed = 0;
                }
            }
        }
    }

    /// Writes the open group, syncs it unless relaxed, and wakes its waiters. No other flush may
    /// be under way.
    fn flush(&self, mut queue: MutexGuard<'_, Queue>) {
        if self.check().is_err() {
            return;
        }
        let (entries, tail) = (queue.open_entries(), queue.tail);
        let (header, mut bytes) = queue.begin_group();
        drop(queue);
        if let Err(error) = catch_panic(|| self.write(&header, &mut bytes, tail)).flatten() {
            self.stop(error);
        }
        telemetry::group_written(entries);

        let mut queue = self.queue.lock();
        queue.is_flushing = false;
        self.flush_ended.notify_all();
        if self.check().is_err() {
            return;
        }
        self.acknowledged.store(queue.started.ticket.0, Ordering::Release);
        let waiters = queue.end_group(bytes);
        if self.is_checkpoint_due(&queue) {
            let _ = self.wake_upkeep.try_send(());
        }
        if queue.open_entries() > 0 && queue.writer != Writer::Active {
            self.wake_writer(queue);
        } else {
            drop(queue);
        }
        wake_all(waiters);
    }

    fn write(&self, header: &GroupHeader, bytes: &mut Vec<u8>, tail: Position) -> Result<()> {
        let padded_end = header.end.next_sector();
        ensure(
            padded_end.0 - tail.0 <= self.ring.capacity,
            "a group overwrites only checkpointed ones",
        )?;
        header.write(self.ring.salt, bytes);
        if self.durability != Durability::Synced {
            return self.file.write_group(self.ring, header.start, bytes);
        }
        // Whole sectors, so that the kernel need not read the old ones first.
        bytes.resize((padded_end.0 - header.start.0) as usize, 0);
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
        let last = Ticket(queue.started.ticket.0 + u64::from(queue.open_entries() > 0));
        while queue.acknowledged.ticket < last {
            self.check()?;
            if queue.is_flushing {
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
        let last = queue.started;
        if queue.synced >= last.position {
            return Ok(());
        }
        queue.sync_began = last.position;
        while queue.acknowledged.ticket < last.ticket {
            self.check()?;
            queue = wait(&self.flush_ended, queue);
        }
        drop(queue);
        self.sync_through(last.position)
    }

    /// Follows the last group with an empty one, so that rot in it is not taken for a torn write.
    pub(crate) fn seal(&self) {
        let queue = self.queue.lock();
        if !queue.is_flushing && queue.unsealed.is_some_and(|end| end <= queue.synced) {
            self.flush(queue);
        }
    }

    /// Is ready once the ticket's group is durable, or the journal has stopped without it.
    pub(crate) fn poll_durable(&self, wait: &mut Wait, context: &Context<'_>) -> Poll<Result<()>> {
        let reports = wait.waker_index.is_some_and(|index| (index + 1) % RESUME_SAMPLE == 0);
        if !reports && self.acknowledged.load(Ordering::Acquire) >= wait.ticket.0 {
            return Poll::Ready(Ok(()));
        }
        let mut queue = self.queue.lock();
        if queue.acknowledged.ticket >= wait.ticket {
            if reports {
                queue.unresumed = queue.unresumed.saturating_sub(RESUME_SAMPLE.into());
            }
            if queue.writer == Writer::Delaying && queue.is_worth_flushing() {
                self.wake_writer(queue);
            }
            return Poll::Ready(Ok(()));
        }
        self.check()?;
        let is_open = wait.ticket > queue.started.ticket;
        let waiters = if is_open { &mut queue.open_waiters } else { &mut queue.flushing_waiters };
        let known = wait.waker_index.and_then(|index| waiters.get(index as usize));
        // An old waker stays in the list, because dropping it could run any code under this lock.
        if !known.is_some_and(|waker| waker.will_wake(context.waker())) {
            waiters.push(context.waker().clone());
            wait.waker_index = Some(waiters.len() as u32 - 1);
        }
        Poll::Pending
    }

    fn is_checkpoint_due(&self, queue: &Queue) -> bool {
        queue.acknowledged.position.0 - queue.tail.0 >= self.ring.capacity / 4
    }

    pub(crate) fn backlog(&self) -> Backlog {
        let queue = self.queue.lock();
        Backlog {
            bytes: queue.acknowledged.position.0 - queue.tail.0,
            fills_the_ring: self.is_checkpoint_due(&queue),
            first_expiry: queue.first_expiry.unwrap_or(Timestamp::NEVER),
        }
    }

    /// Sets the acknowledged entries aside for a checkpoint, and says where they end. They can
    /// still be [read](Self::read) until they are [released](Self::release).
    pub(crate) fn freeze(&self) -> (Arc<Log>, GroupEnd) {
        let queue = &mut *self.queue.lock();
        let frozen =
            queue.log.take_before(queue.acknowledged.mark, mem::take(&mut queue.spare_log));
        queue.first_expiry = queue.log.first_expiry();
        (queue.frozen.insert(frozen.into()).clone(), queue.acknowledged)
    }

    pub(crate) fn release(&self, frozen: Arc<Log>) {
        self.queue.lock().frozen = None;
        let spare = Arc::into_inner(frozen).map(Log::cleared).unwrap_or_default();
        self.queue.lock().spare_log = spare;
    }

    /// Notes a commit of the catalog in the header, and then frees the ring up to its cut.
    pub(crate) fn recycle(&self, commit: u64, cut: Position) -> Result<()> {
        self.file.write_header(commit, self.ring)?;
        self.sync_through(Position::default())?;
        let mut queue = self.queue.lock();
        ensure(
            (queue.tail..=queue.acknowledged.position).contains(&cut),
            "a cut lies among acknowledged groups",
        )?;
        queue.tail = cut;
        queue.stats.checkpoints += 1;
        Ok(())
    }

    /// Fails once the store has stopped.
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
        let waiters = [mem::take(&mut queue.flushing_waiters), mem::take(&mut queue.open_waiters)];
        self.work_for_writer.notify_all();
        drop(queue);
        if is_new_fault {
            telemetry::stopped(cause);
        }
        let _ = self.wake_upkeep.try_send(());
        self.stopped.notify(usize::MAX);
        waiters.into_iter().for_each(wake_all);
        cause.clone()
    }

    /// After `stop`, waits until no thread touches the file any more.
    pub(crate) fn wait_until_idle(&self) {
        let mut queue = self.queue.lock();
        while queue.is_flushing {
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
        EngineStats { checkpoint_lag_bytes: queue.started.position.0 - queue.tail.0, ..queue.stats }
    }
}

/// The acknowledged entries that wait for a checkpoint.
pub(crate) struct Backlog {
    /// What they take of the ring.
    pub(crate) bytes: u64,
    /// Whether a checkpoint must start now, to end before the ring is full.
    pub(crate) fills_the_ring: bool,
    pub(crate) first_expiry: Timestamp,
}

fn wake_all(wakers: Vec<Waker>) {
    wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
}
