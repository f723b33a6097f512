//! The ring, and a group: the journal entries that share one write and one sync.

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::fs::SECTOR_BYTES;

/// The checksum and the four fields of [`GroupHeader`], as little-endian `u64`s.
pub(crate) const GROUP_HEADER_BYTES: usize = 40;

/// The ring of one opening. Groups of earlier openings fail their checksum under its salt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ring {
    pub(crate) salt: u64,
    pub(crate) capacity: u64,
}

/// Bytes since the journal's start. It never wraps, so it is also a group's sequence number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position(pub(crate) u64);

impl Position {
    pub(crate) fn next_sector(self) -> Self {
        Self(self.0.div_ceil(SECTOR_BYTES).saturating_mul(SECTOR_BYTES))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupHeader {
    pub(crate) start: Position,
    pub(crate) end: Position,
    /// The end of the group before it.
    pub(crate) follows: Position,
    /// All groups that end at or before this were on the disk before this one was written.
    pub(crate) synced: Position,
}

impl GroupHeader {
    /// Fills in the front of `group`, which was left free for it.
    pub(crate) fn write(&self, salt: u64, group: &mut [u8]) {
        let fields = [self.start, self.end, self.follows, self.synced];
        for (field, bytes) in fields.iter().zip(group[8..].chunks_exact_mut(8)) {
            bytes.copy_from_slice(&field.0.to_le_bytes());
        }
        let checksum = XxHash3_64::oneshot_with_seed(salt, &group[8..]);
        group[..8].copy_from_slice(&checksum.to_le_bytes());
    }

    /// Reads the fields without checking them.
    pub(crate) fn peek(bytes: &[u8]) -> Option<Self> {
        let field = |index: usize| {
            Some(Position(u64::from_le_bytes(*bytes.get(8 * index..)?.first_chunk()?)))
        };
        Some(Self { start: field(1)?, end: field(2)?, follows: field(3)?, synced: field(4)? })
    }
}

pub(crate) fn is_intact(salt: u64, group: &[u8]) -> bool {
    group.len() >= GROUP_HEADER_BYTES
        && XxHash3_64::oneshot_with_seed(salt, &group[8..]).to_le_bytes() == group[..8]
}
