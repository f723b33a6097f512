//! Group commit: who writes the open group and syncs the ring, and when.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use onceward_core::callback::contain;
use onceward_core::{Caller, Result, Wait};

use super::Journal;
use super::queue::{Queue, RESUME_SAMPLE, Writer};
use super::ticket::{GroupNumber, Stage};
use crate::base::config::Durability;
use crate::base::fault::{catch_panic, ensure};
use crate::base::sync::{MutexGuard, wait, wait_for};
use crate::base::telemetry;
use crate::format::group::{GroupHeader, Position};

/// The longest that a group waits for callers who were answered before it.
const DELAY_MAX: Duration = Duration::from_millis(1);

/// A list of wakers with room for so many is used again. A smaller one costs less to allocate
/// than to give back.
const KEPT_WAKERS: RangeInclusive<usize> = 64..=16 << 10;

/// A caller that gives up leaves its waker behind, so a disk that has stalled takes only so many.
const STALLED_WAITERS_MAX: usize = 16 << 10;

type Locked<'a> = MutexGuard<'a, Queue>;

/// Whose thread flushes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flusher {
    Writer,
    /// It syncs only if the group that it has written needs that, and leaves the rest to a writer.
    Caller,
    /// It waits for a sync. If it left that to others, a stream of writes could put it off for ever.
    SyncWaiter,
}

impl Journal {
    /// Sees to it that the open group is flushed. A blocking caller that finds the journal idle
    /// does it itself, which saves two thread switches.
    pub(crate) fn submit(&self, caller: Caller) {
        let queue = self.queue.lock();
        if !queue.needs_submit() {
            return;
        }
        if caller == Caller::Blocking && queue.writer == Writer::Idle && queue.is_worth_flushing() {
            self.flush(queue, Flusher::Caller);
        } else {
            self.wake_writer(queue);
        }
    }

    /// Unlocks first, or parking_lot would hand the lock to the writer while it is still asleep, and
    /// every caller would wait until it gets a core.
    fn wake_writer(&self, mut queue: Locked<'_>) {
        queue.writer = Writer::Active;
        drop(queue);
        self.work_for_writer.notify_one();
    }

    /// A writer thread's loop. It returns when the journal stops.
    pub(crate) fn run_writer(&self) {
        let mut queue = self.queue.lock();
        while self.check().is_ok() {
            if !queue.has_work() {
                queue.writer = Writer::Idle;
                queue = wait(&self.work_for_writer, queue);
            } else if queue.is_worth_flushing() {
                queue.writer = Writer::Active;
                self.flush(queue, Flusher::Writer);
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

    /// Writes the open group if it can, syncs if somebody waits for that, and wakes the waiters.
    fn flush<'a>(&'a self, mut queue: Locked<'a>, flusher: Flusher) {
        let mut may_sync = true;
        if queue.can_write() {
            let Some(locked) = self.write_group(queue) else { return };
            queue = locked;
            may_sync = flusher != Flusher::Caller || queue.sync_wanted == queue.written.group;
        }
        let mut answered = queue.take_answered(Stage::Written);
        if may_sync && queue.can_sync() {
            let Some(locked) = self.sync_groups(queue, answered) else { return };
            queue = locked;
            answered = queue.take_answered(Stage::Synced);
            if flusher == Flusher::Writer {
                queue.writer = Writer::Active;
            }
        }
        if self.is_checkpoint_due(&queue) {
            let _ = self.wake_upkeep.try_send(());
        }
        self.hand_over(queue, answered);
    }

    /// Unlocks, leaves any work to a writer thread, and wakes the callers who have their answer.
    pub(super) fn hand_over(&self, queue: Locked<'_>, mut answered: Vec<Waker>) {
        if queue.has_work() && queue.writer != Writer::Active {
            self.wake_writer(queue);
        } else {
            drop(queue);
        }
        wake_all(&mut answered);
        if KEPT_WAKERS.contains(&answered.capacity()) {
            self.queue.lock().waiters[Stage::Synced as usize].spare = answered;
        }
    }

    /// It lets go of the lock meanwhile, and returns `None` if the journal has stopped.
    fn write_group<'a>(&'a self, mut queue: Locked<'a>) -> Option<Locked<'a>> {
        self.check().ok()?;
        let (entries, tail) = (queue.open_entries(), queue.tail);
        let (header, mut bytes) = queue.begin_write();
        drop(queue);
        if let Err(error) = catch_panic(|| self.write(&header, &mut bytes, tail)).flatten() {
            self.stop(error);
        }
        telemetry::group_written(entries);

        let mut queue = self.queue.lock();
        queue.is_writing = false;
        self.flush_ended.notify_all();
        self.check().ok()?;
        queue.end_write(bytes);
        self.reached[Stage::Written as usize].store(queue.written.group.0, Ordering::Release);
        Some(queue)
    }

    fn write(&self, header: &GroupHeader, bytes: &mut Vec<u8>, tail: Position) -> Result<()> {
        let padded_end = header.end.next_sector();
        ensure(
            padded_end.0 - tail.0 <= self.ring.capacity,
            "a group overwrites only checkpointed ones",
        )?;
        header.write(self.ring.salt, bytes);
        // Whole sectors, so that the kernel need not read the old ones first, and nothing of the
        // last lap stays in them. Relaxed groups are small and many, so only a sector's first is padded.
        let enters_sector = padded_end > header.follows.next_sector();
        if enters_sector || !matches!(self.durability, Durability::Relaxed(_)) {
            bytes.resize((padded_end.0 - header.start.0) as usize, 0);
        }
        self.file.write_group(self.ring, header.start, bytes)
    }

    /// Syncs the written groups, and first wakes those who need not wait for that. It lets go of
    /// the lock meanwhile, and returns `None` if the journal has stopped.
    fn sync_groups<'a>(
        &'a self,
        mut queue: Locked<'a>,
        answered: Vec<Waker>,
    ) -> Option<Locked<'a>> {
        (queue.sync_began, queue.is_syncing) = (queue.written, true);
        queue.sync_began_at = Some(Instant::now());
        // Until the sync is over, the other writer thread must be woken for what can be written.
        queue.writer = Writer::Idle;
        self.hand_over(queue, answered);
        let took = catch_panic(|| self.sync_file()).flatten().map_err(|error| self.stop(error));

        let mut queue = self.queue.lock();
        queue.is_syncing = false;
        self.flush_ended.notify_all();
        queue.stats.count_sync(self.check().and(took).ok()?);
        queue.synced = queue.sync_began;
        self.reached[Stage::Synced as usize].store(queue.synced.group.0, Ordering::Release);
        Some(queue)
    }

    /// Returns how long it took. A failed sync is never retried.
    pub(super) fn sync_file(&self) -> Result<Duration> {
        let _turn = self.sync_turn.lock();
        self.check()?;
        let began = Instant::now();
        self.file.file.sync().map_err(|error| self.stop(error))?;
        let took = began.elapsed();
        telemetry::synced(took);
        Ok(took)
    }

    /// Blocks until all that was appended may be answered.
    pub(crate) fn drain(&self) -> Result<()> {
        let queue = self.queue.lock();
        let (started, open) = (queue.started.group, queue.started.group.next());
        let written = if queue.open_entries() > 0 { open } else { started };
        let synced =
            if queue.open_needs[Stage::Synced as usize] { open } else { queue.sync_wanted };
        self.flush_until(queue, written, synced)
    }

    /// Blocks until the groups up to `last` are synced, if their writes have begun.
    pub(crate) fn sync_through(&self, last: GroupNumber) -> Result<()> {
        let mut queue = self.queue.lock();
        let last = last.min(queue.started.group);
        queue.sync_wanted = queue.sync_wanted.max(last);
        self.flush_until(queue, last, last)
    }

    /// Syncs the groups that were answered without a sync.
    pub(crate) fn sync(&self) -> Result<()> {
        self.sync_through(GroupNumber(u64::MAX))
    }

    fn flush_until<'a>(
        &'a self,
        mut queue: Locked<'a>,
        written: GroupNumber,
        synced: GroupNumber,
    ) -> Result<()> {
        while queue.written.group < written || queue.synced.group < synced {
            self.check()?;
            if queue.has_work() {
                let needs_sync = queue.synced.group < synced;
                self.flush(queue, if needs_sync { Flusher::SyncWaiter } else { Flusher::Caller });
                queue = self.queue.lock();
            } else {
                queue = wait(&self.flush_ended, queue);
            }
        }
        self.check()
    }

    /// The last group that is written and not synced. If there is none, it waits once for a flush,
    /// or for `timeout`.
    pub(crate) fn wait_for_unsynced(&self, timeout: Duration) -> Option<GroupNumber> {
        let mut queue = self.queue.lock();
        if queue.written.group == queue.synced.group {
            queue = wait_for(&self.flush_ended, queue, timeout).0;
        }
        Some(queue.written.group).filter(|&written| written > queue.synced.group)
    }

    /// Follows the last group with an empty one, so that rot in it is not taken for a torn write.
    pub(crate) fn seal(&self) {
        let mut queue = self.queue.lock();
        let is_idle = !queue.is_writing && !queue.is_syncing;
        if is_idle && queue.unsealed.is_some_and(|end| end <= queue.synced.position) {
            let is_synced = self.durability == Durability::Synced;
            let stage = if is_synced { Stage::Synced } else { Stage::Written };
            queue.open_needs[stage as usize] = true;
            self.flush(queue, Flusher::Caller);
        }
    }

    /// Is ready once the ticket's group has reached its stage, or the journal has stopped short of it.
    #[inline]
    pub(crate) fn poll_durable(&self, wait: &mut Wait, context: &Context<'_>) -> Poll<Result<()>> {
        let (group, stage) = GroupNumber::of(wait.ticket);
        if !reports_resuming(wait)
            && self.reached[stage as usize].load(Ordering::Acquire) >= group.0
        {
            return Poll::Ready(Ok(()));
        }
        self.poll_with_lock(wait, context)
    }

    #[inline(never)]
    fn poll_with_lock(&self, wait: &mut Wait, context: &Context<'_>) -> Poll<Result<()>> {
        let ((group, stage), mut queue) = (GroupNumber::of(wait.ticket), self.queue.lock());
        if queue.reached(stage) >= group {
            if reports_resuming(wait) {
                queue.unresumed = queue.unresumed.saturating_sub(RESUME_SAMPLE.into());
            }
            if queue.writer == Writer::Delaying && queue.is_worth_flushing() {
                self.wake_writer(queue);
            }
            return Poll::Ready(Ok(()));
        }
        self.check()?;
        if queue.waiters[stage as usize].count() >= STALLED_WAITERS_MAX
            && wait.waker_index.is_none()
        {
            queue.check_stall()?;
        }
        queue.waiters[stage as usize].add(group, wait, context.waker());
        Poll::Pending
    }

    /// After `stop`, waits until no thread touches the file any more.
    pub(crate) fn wait_until_idle(&self) {
        let mut queue = self.queue.lock();
        while queue.is_writing || queue.is_syncing {
            queue = wait(&self.flush_ended, queue);
        }
        drop(queue);
        drop(self.sync_turn.lock());
    }
}

#[inline]
fn reports_resuming(wait: &Wait) -> bool {
    wait.waker_index.is_some_and(|index| (index + 1) % RESUME_SAMPLE == 0)
}

pub(super) fn wake_all(wakers: &mut Vec<Waker>) {
    wakers.drain(..).for_each(|waker| contain(|| waker.wake()));
}
