//! A shard's changes that the archive does not have yet, encoded and end to end.
//!
//! A write so allocates nothing, and a checkpoint reads memory in order and frees nothing.

use std::cell::Cell;
use std::ops::Range;

use onceward_core::{Standing, Ticket, Write, codec};

use crate::archive::BlockKey;
use crate::prefetch;
use crate::shard::KeyHash;

/// A log that grew past this gives its memory back. Each shard has two.
const KEPT_BYTES_MAX: usize = 32 << 10;
const KEPT_CHANGES_MAX: usize = 128;
/// About what an encoded record takes beyond the bytes that its quota counts.
const USUAL_FRAMING_BYTES: usize = 64;

/// Bytes of a shard's log since the store was opened. They never repeat, so they name a change.
pub(crate) type Extent = Range<u64>;

/// A write, from its append until its checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub(crate) hash: KeyHash,
    pub(crate) ticket: Ticket,
    /// Holds the record or, for a removal, the id.
    pub(crate) extent: Extent,
    /// `None` for a removal.
    pub(crate) standing: Option<Standing>,
    /// The block that holds the record it superseded, which its checkpoint must delete.
    pub(crate) replaces: Option<BlockKey>,
}

#[derive(Default)]
pub(crate) struct Log {
    start: u64,
    bytes: Vec<u8>,
    /// In the order of their tickets.
    changes: Vec<Change>,
}

impl Log {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Adds the encoding of a change, whose place `change` is told.
    pub(crate) fn push(
        &mut self,
        encoded: &[u8],
        change: impl FnOnce(Extent) -> Change,
    ) -> &Change {
        let start = self.end();
        self.bytes.extend_from_slice(encoded);
        self.changes.push(change(start..self.end()));
        &self.changes[self.changes.len() - 1]
    }

    /// Starts to fetch the memory that `write` will be pushed into.
    pub(crate) fn prefetch_room(&self, write: &Write) {
        let own_bytes = write.record().map_or(0, |record| record.usage().bytes as usize);
        prefetch::room_after(&self.bytes, own_bytes + USUAL_FRAMING_BYTES);
        prefetch::room_after(&self.changes, 1);
    }

    pub(crate) fn changes(&self) -> &[Change] {
        &self.changes
    }

    pub(crate) fn holds(&self, extent: &Extent) -> bool {
        extent.start >= self.start
    }

    pub(crate) fn bytes(&self, extent: &Extent) -> &[u8] {
        &self.bytes[(extent.start - self.start) as usize..(extent.end - self.start) as usize]
    }

    /// Takes out the changes up to `cut`, if there are any, and goes on in the memory of `spare`.
    pub(crate) fn take_through(&mut self, cut: Ticket, spare: &mut Self) -> Option<Self> {
        let count = self.changes.partition_point(|change| change.ticket <= cut);
        let (start, mut rest) = (self.changes[..count].last()?.extent.end, std::mem::take(spare));
        rest.bytes.extend_from_slice(self.bytes(&(start..self.end())));
        rest.changes.extend(self.changes.drain(count..));
        Some(std::mem::replace(self, Self { start, ..rest }))
    }

    /// An empty log with this one's memory.
    pub(crate) fn recycled(mut self) -> Self {
        if self.bytes.capacity() > KEPT_BYTES_MAX || self.changes.capacity() > KEPT_CHANGES_MAX {
            return Self::default();
        }
        self.bytes.clear();
        self.changes.clear();
        self
    }
}

/// Lends `work` the write as a log holds it: the record or, for a removal, the id.
pub(crate) fn with_encoding<T>(write: &Write, work: impl FnOnce(&[u8]) -> T) -> T {
    thread_local! {
        /// It stays in the CPU's cache, which the encoder's many small writes need.
        static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    }
    let mut encoded = SCRATCH.try_with(Cell::take).unwrap_or_default();
    match write.record() {
        Some(record) => codec::encode_into(record, &mut encoded),
        None => codec::encode_into(write.id(), &mut encoded),
    }
    let done = work(&encoded);
    if encoded.capacity() <= KEPT_BYTES_MAX {
        encoded.clear();
        let _ = SCRATCH.try_with(|scratch| scratch.set(encoded));
    }
    done
}

/// The id that a log's encoding of a record or a removal starts with.
pub(crate) fn id_in(encoded: &[u8]) -> &[u8] {
    codec::leading_bytes(encoded).expect("this process encoded it")
}
