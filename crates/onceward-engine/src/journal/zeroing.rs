//! Overwriting the free part of the ring, which still holds checkpointed entries.

use onceward_core::Result;

use super::Journal;
use crate::base::sync::wait;
use crate::format::group::Position;

/// Groups wait while this much is written, and their next sync may have to take it along.
const STEP_BYTES: u64 = 256 << 10;

/// The positions whose places in the ring are still to be overwritten.
pub(crate) struct Zeroing(std::ops::Range<Position>);

impl Journal {
    /// For all that was appended before the call. A checkpoint must come before the first step.
    pub(crate) fn begin_zeroing(&self) -> Result<Zeroing> {
        self.drain().and_then(|()| self.sync())?;
        // No later group shares a sector with a synced one.
        let end = self.queue.lock().synced.position.next_sector();
        Ok(Zeroing(end..Position(end.0 + self.ring.capacity)))
    }

    /// Returns how many bytes it wrote, which is zero once it is done.
    pub(crate) fn zero_step(&self, Zeroing(left): &mut Zeroing) -> Result<u64> {
        let mut queue = self.queue.lock();
        while queue.is_writing {
            queue = wait(&self.flush_ended, queue);
        }
        self.check()?;
        // Groups have overwritten the places of the positions that they have reached.
        let start = left.start.max(queue.started.position.next_sector()).min(left.end);
        let offset = start.0 % self.ring.capacity;
        let bytes = (left.end.0 - start.0).min(self.ring.capacity - offset).min(STEP_BYTES);
        queue.is_writing = true;
        drop(queue);
        let written = self.file.write_zeros(offset..offset + bytes).map_err(|it| self.stop(it));

        let mut queue = self.queue.lock();
        queue.is_writing = false;
        self.flush_ended.notify_all();
        self.hand_over(queue, Vec::new());
        written.and_then(|()| self.sync_file())?;
        left.start = Position(start.0 + bytes);
        Ok(bytes)
    }
}
