//! A record's place in the archive, packed small because the index holds one for each key.

use crate::format::directory::DirectoryEntry;
use crate::format::frame::{FILE_BYTES_MAX, FileNumber, Location};

const OFFSET_BITS: u32 = FILE_BYTES_MAX.ilog2();

/// The low 16 bits of a file's number. No two of a store's files have the same at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileSlot(u16);

impl FileSlot {
    pub(super) const COUNT: usize = 1 << 16;

    pub(crate) fn of(number: FileNumber) -> Self {
        Self(number.0 as u16)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))]
pub(crate) struct Place {
    slot: FileSlot,
    /// The offset, and above it the power of two that the frame's length rounds up to.
    offset_and_size: u32,
}

impl Place {
    pub(crate) fn of(entry: &DirectoryEntry) -> Self {
        let size = entry.frame_bytes.next_power_of_two().ilog2();
        Self {
            slot: FileSlot::of(entry.location.file),
            offset_and_size: size << OFFSET_BITS | entry.location.offset,
        }
    }

    pub(crate) fn slot(self) -> FileSlot {
        self.slot
    }

    pub(crate) fn location(self, file: FileNumber) -> Location {
        Location { file, offset: self.offset_and_size & ((1 << OFFSET_BITS) - 1) }
    }

    pub(super) fn frame_bytes_bound(self) -> u64 {
        1 << (self.offset_and_size >> OFFSET_BITS)
    }
}
