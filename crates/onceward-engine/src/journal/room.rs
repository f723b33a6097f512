//! Whether the ring and the reserve have room for a write, and when a checkpoint must make some.

use std::time::Instant;

use super::Journal;
use super::cost::{CatalogSize, Cost, Demand, Priority};
use super::queue::Queue;
use crate::fs::SECTOR_BYTES;

/// Room for the padding before and after a group, an empty group, and the rest of the tail's sector.
const SLACK_BYTES: u64 = 4 * SECTOR_BYTES;

/// What a write lacks.
pub(crate) enum Shortage {
    None,
    /// A reserve of this size.
    Reserve(u64),
    Checkpoint,
}

impl Journal {
    /// The size of a reserve that admits `cost`.
    #[inline(always)]
    fn reserve_for(&self, queue: &Queue, cost: Cost, priority: Priority) -> u64 {
        match priority {
            Priority::Low => cost.disk_bytes(queue.catalog) + self.reserve.usual_bytes() / 4,
            Priority::High => cost.disk_bytes(queue.catalog),
            Priority::Always => 0,
        }
    }

    /// One write may take half of the ring.
    #[inline(always)]
    pub(crate) fn entry_bytes_max(&self) -> u64 {
        (self.ring.capacity / 2).saturating_sub(SLACK_BYTES)
    }

    #[inline(always)]
    fn fits_ring(&self, queue: &Queue, bytes: u64) -> bool {
        queue.used_bytes() + bytes + SLACK_BYTES <= self.ring.capacity
    }

    /// Counts the write's cost, unless there is no room for it.
    #[inline(always)]
    pub(super) fn take_room(&self, queue: &mut Queue, demand: &Demand) -> bool {
        let cost = queue.cost + demand.cost;
        let has_room = self.fits_ring(queue, demand.ring_bytes)
            && self.reserve_for(queue, cost, demand.priority) <= self.reserve.bytes();
        if has_room {
            queue.cost = cost;
        }
        has_room
    }

    pub(crate) fn shortage(&self, demand: &Demand) -> Shortage {
        let mut queue = self.queue.lock();
        let needed_bytes = self.reserve_for(&queue, queue.cost + demand.cost, demand.priority);
        let may_grow = queue.cost.disk_bytes(queue.catalog) < 2 * self.cost_bytes_max()
            || queue.used_bytes() == 0;
        match (self.fits_ring(&queue, demand.ring_bytes), needed_bytes <= self.reserve.bytes()) {
            (true, true) => Shortage::None,
            (true, false) if may_grow => Shortage::Reserve(needed_bytes),
            _ => {
                queue.full_since.get_or_insert_with(Instant::now);
                Shortage::Checkpoint
            }
        }
    }

    /// The size of a reserve that admits this cost, once all other writes are checkpointed.
    pub(crate) fn reserve_for_only(&self, cost: Cost, priority: Priority) -> u64 {
        self.reserve_for(&self.queue.lock(), cost, priority)
    }

    /// The size of a reserve that admits this cost, beside all that waits for a checkpoint.
    pub(crate) fn reserve_for_further(&self, cost: Cost, priority: Priority) -> u64 {
        let queue = self.queue.lock();
        self.reserve_for(&queue, queue.cost + cost, priority)
    }

    /// Holds part of the reserve for upkeep's own work, unless it lacks that much. The part must be
    /// [given back](Self::give_back) before the next checkpoint.
    pub(crate) fn set_aside(&self, cost: Cost, priority: Priority) -> bool {
        let mut queue = self.queue.lock();
        let fits = self.reserve_for(&queue, queue.cost + cost, priority) <= self.reserve.bytes();
        if fits {
            queue.cost = queue.cost + cost;
            queue.set_aside = queue.set_aside + cost;
        }
        fits
    }

    pub(crate) fn give_back(&self) {
        let queue = &mut *self.queue.lock();
        queue.cost = queue.cost - std::mem::take(&mut queue.set_aside);
        // The next turn makes room. A write that still lacks it asks again.
        queue.full_since = None;
    }

    pub(crate) fn set_catalog_size(&self, size: CatalogSize) {
        self.queue.lock().catalog = size;
    }

    /// A checkpoint starts when it may need this much disk, and writes wait for it at twice that. So
    /// the reserve grows no further, except for one large write.
    fn cost_bytes_max(&self) -> u64 {
        4 * self.ring.capacity.max(1 << 20)
    }

    /// Whether a checkpoint must start now, to end before writes have to wait, or to free space.
    pub(super) fn is_checkpoint_due(&self, queue: &Queue) -> bool {
        let (written_bytes, cost) =
            (queue.written.position.0 - queue.tail.0, queue.written.cost - queue.checkpointed);
        written_bytes.max(cost.replaced_bytes) >= self.ring.capacity / 4
            || written_bytes > 0 && cost.disk_bytes(queue.catalog) >= self.cost_bytes_max()
    }
}
