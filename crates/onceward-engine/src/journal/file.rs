//! The journal's file: a header, then the ring.

use onceward_core::Result;

use crate::format::FORMAT_VERSION;
use crate::format::group::{Position, Ring};
use crate::format::header::{self, HEADERS_BYTES, Header, JOURNAL_MAGIC, StoreId};
use crate::fs::NamedFile;

/// Small, because Linux caches a file in folios as large as its writes, and a small write into a
/// large folio is slow.
const ZERO_STEP_BYTES: u64 = 16 << 10;

pub(crate) struct JournalFile {
    pub(crate) file: NamedFile,
    pub(crate) store: StoreId,
}

impl JournalFile {
    /// The header's sequence is the catalog's last commit that the journal has heard of.
    pub(crate) fn read_header(file: &NamedFile) -> Result<Header<Ring>> {
        header::decode(JOURNAL_MAGIC, &file.read(0, HEADERS_BYTES)?, file.path())
    }

    /// It leaves the sync to the caller.
    pub(crate) fn write_header(&self, commit: u64, ring: Ring) -> Result<()> {
        let (sector, offset) =
            header::encode((JOURNAL_MAGIC, FORMAT_VERSION), self.store, commit, &ring);
        self.file.write_at(&sector, offset)
    }

    /// Writes zeros over part of the ring, and syncs. Later syncs of that part then touch no
    /// metadata and need no space.
    pub(crate) fn zero(&self, part: std::ops::Range<u64>) -> Result<()> {
        self.write_zeros(part).and_then(|()| self.file.sync())
    }

    pub(super) fn write_zeros(&self, part: std::ops::Range<u64>) -> Result<()> {
        let zeros = [0; ZERO_STEP_BYTES as usize];
        for offset in part.clone().step_by(zeros.len()) {
            let length = (part.end - offset).min(ZERO_STEP_BYTES) as usize;
            self.file.write_at(&zeros[..length], HEADERS_BYTES + offset)?;
        }
        Ok(())
    }

    pub(super) fn write_group(&self, ring: Ring, position: Position, bytes: &[u8]) -> Result<()> {
        let offset = position.0 % ring.capacity;
        let (head, wrapped) = bytes.split_at(bytes.len().min((ring.capacity - offset) as usize));
        self.file.write_at(head, HEADERS_BYTES + offset)?;
        if !wrapped.is_empty() {
            self.file.write_at(wrapped, HEADERS_BYTES)?;
        }
        Ok(())
    }
}
