//! The journal's file: a header, then the ring.

use onceward_core::Result;
use serde::{Deserialize, Serialize};

use super::group::Position;
use crate::fs::NamedFile;
use crate::slots::{self, Magic, SLOTS_BYTES, Slot, StoreId};

const MAGIC: &Magic = b"onceward journal";
/// Small, because Linux caches a file in folios as large as its writes, and a small write into a
/// large folio is slow.
const PREWRITE_STEP_BYTES: u64 = 16 << 10;

/// The ring of one opening. Groups of earlier openings fail their checksum under its salt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ring {
    pub(crate) salt: u64,
    pub(crate) capacity: u64,
}

pub(crate) struct JournalFile {
    pub(crate) file: NamedFile,
    pub(crate) store: StoreId,
}

impl JournalFile {
    /// The header's sequence is the last checkpoint that the journal has heard of.
    pub(crate) fn read_header(file: &NamedFile) -> Result<Slot<Ring>> {
        slots::read(file, MAGIC)
    }

    pub(crate) fn write_header(&self, checkpoint: u64, ring: Ring) -> Result<()> {
        slots::write(
            &self.file,
            MAGIC,
            &Slot { store: self.store, sequence: checkpoint, body: ring },
        )
    }

    /// Writes the ring's new part once, so that later syncs touch no metadata and need no space.
    pub(crate) fn grow(&self, old_capacity: u64, capacity: u64) -> Result<()> {
        let zeros = [0; PREWRITE_STEP_BYTES as usize];
        for offset in (old_capacity..capacity).step_by(zeros.len()) {
            let length = (capacity - offset).min(PREWRITE_STEP_BYTES) as usize;
            self.file.write_at(&zeros[..length], SLOTS_BYTES + offset)?;
        }
        self.file.sync()
    }

    pub(super) fn write_group(&self, ring: Ring, position: Position, bytes: &[u8]) -> Result<()> {
        let offset = position.0 % ring.capacity;
        let (head, wrapped) = bytes.split_at(bytes.len().min((ring.capacity - offset) as usize));
        self.file.write_at(head, SLOTS_BYTES + offset)?;
        if !wrapped.is_empty() {
            self.file.write_at(wrapped, SLOTS_BYTES)?;
        }
        Ok(())
    }
}
