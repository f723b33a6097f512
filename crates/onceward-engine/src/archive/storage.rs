//! redb's view of the archive file.
//!
//! redb keeps both its commit slots in one sector, and would not survive that sector being
//! garbled at a power cut. So its first page lives in our two header slots, and the rest follows.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use onceward_core::{Blob, Error, ErrorKind, Result};
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::{Reserve, page};
use crate::fault::damaged;
use crate::fs::NamedFile;
use crate::slots::{self, Magic, SLOTS_BYTES, Slot, StoreId};

const MAGIC: &Magic = b"onceward archive";
const PAGE_BYTES: usize = 4096;
/// redb uses 320 bytes of its first page.
const KEPT_BYTES: usize = 1024;
const SHIFT_BYTES: u64 = SLOTS_BYTES - PAGE_BYTES as u64;

/// How many bytes a commit writes between syncs. The journal's syncs queue behind these at the
/// device, so short ones keep claims quick, and long ones get a checkpoint done sooner.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    Gentle = 256 << 10,
    Hurried = 1 << 20,
    /// For when claims wait longer for a core than for the device.
    Crowded = 16 << 20,
}

pub(crate) struct Storage {
    file: NamedFile,
    pub(crate) store: StoreId,
    pub(crate) reserve: Reserve,
    head: Mutex<Head>,
    failure: OnceLock<Error>,
}

struct Head {
    page: Vec<u8>,
    sequence: u64,
    changed: bool,
    unsynced_bytes: usize,
    pace: Pace,
}

impl Storage {
    pub(crate) fn create(file: NamedFile, store: StoreId) -> Result<Self> {
        file.resize(0)?;
        Ok(Self::new(file, store, 0, &[], Reserve::none()))
    }

    pub(crate) fn open(file: NamedFile, reserve: Reserve) -> Result<Self> {
        // The newest slot must be on the disk before the other one is overwritten.
        file.sync()?;
        file.forget_cached_head();
        let slot: Slot<Blob> = slots::read(&file, MAGIC)?;
        Ok(Self::new(file, slot.store, slot.sequence, &slot.body, reserve))
    }

    fn new(file: NamedFile, store: StoreId, sequence: u64, kept: &[u8], reserve: Reserve) -> Self {
        let mut page = kept.to_vec();
        page.resize(PAGE_BYTES, 0);
        let head = Mutex::new(Head {
            page,
            sequence,
            changed: false,
            unsynced_bytes: 0,
            pace: Pace::Hurried,
        });
        Self { file, store, reserve, head, failure: OnceLock::new() }
    }

    pub(crate) fn path(&self) -> &Path {
        self.file.path()
    }

    pub(crate) fn allocated(&self) -> Result<u64> {
        self.file.allocated()
    }

    pub(crate) fn size(&self) -> Result<u64> {
        self.file.size()
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Latches the first error, and returns it.
    pub(super) fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    fn latched<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T, BackendError> {
        self.check()
            .and_then(|()| call())
            .map_err(|error| BackendError::Other(Box::new(self.fail(error))))
    }

    /// Repeats a write that found the disk full for as long as the reserve can make room.
    fn with_reserve(&self, write: impl Fn() -> Result<()>) -> Result<()> {
        loop {
            match write() {
                Err(error) if error.kind() == ErrorKind::StorageFull && self.reserve.draw()? => {}
                result => return result,
            }
        }
    }

    pub(crate) fn set_pace(&self, pace: Pace) {
        self.head.lock().pace = pace;
    }

    fn keep_pace(&self, written_bytes: usize) -> Result<()> {
        let mut head = self.head.lock();
        head.unsynced_bytes += written_bytes;
        if head.unsynced_bytes < head.pace as usize {
            return Ok(());
        }
        head.unsynced_bytes = 0;
        self.file.sync()
    }

    fn sync(&self) -> Result<()> {
        let mut head = self.head.lock();
        head.unsynced_bytes = 0;
        if head.changed {
            let (kept, rest) = head.page.split_at(KEPT_BYTES);
            if rest.iter().any(|&byte| byte != 0) {
                return Err(damaged(self.path(), "redb wrote into its own header page"));
            }
            let slot =
                Slot { store: self.store, sequence: head.sequence + 1, body: Blob::from(kept) };
            self.with_reserve(|| slots::write(&self.file, MAGIC, &slot))?;
            (head.sequence, head.changed) = (slot.sequence, false);
        }
        self.file.sync()
    }
}

pub(super) struct Backend(pub(super) Arc<Storage>);

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.path().fmt(f)
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.latched(|| Ok(self.0.file.size()?.saturating_sub(SHIFT_BYTES)))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        if let Some(head) = head_range(offset, out.len()) {
            out.copy_from_slice(&self.0.head.lock().page[head]);
            return Ok(());
        }
        self.0.latched(|| {
            self.0.file.read_at(out, offset.saturating_add(SHIFT_BYTES))?;
            let intact = page::unseal(offset, out);
            intact.then_some(()).ok_or_else(|| damaged(self.0.path(), "a page fails its check"))
        })
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.latched(|| self.0.with_reserve(|| self.0.file.resize(len + SHIFT_BYTES)))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.latched(|| self.0.sync())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        if let Some(range) = head_range(offset, data.len()) {
            let mut head = self.0.head.lock();
            head.page[range].copy_from_slice(data);
            head.changed = true;
            return Ok(());
        }
        self.0.latched(|| {
            let sealed = page::seal(offset, data).filter(|_| offset >= PAGE_BYTES as u64);
            let sealed = sealed
                .ok_or_else(|| damaged(self.0.path(), "redb wrote an unknown kind of page"))?;
            self.0.with_reserve(|| self.0.file.write_at(&sealed, offset + SHIFT_BYTES))?;
            self.0.keep_pace(data.len())
        })
    }
}

/// redb reads and writes either within its first page, or one whole page after it.
fn head_range(offset: u64, length: usize) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    Some(start..start.checked_add(length)?).filter(|range| range.end <= PAGE_BYTES)
}
