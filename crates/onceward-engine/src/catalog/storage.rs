//! redb's view of the catalog's file.
//!
//! redb keeps both its commit slots in one sector, and would not survive that sector being
//! garbled at a power cut. So its first page lives in our two-copy header, and the rest follows.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use onceward_core::{Blob, Error, Result};
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::page;
use crate::base::fault::damaged;
use crate::format::FORMAT_VERSION;
use crate::format::header::{self, CATALOG_MAGIC, HEADERS_BYTES, Header, Magic, StoreId};
use crate::fs::{NamedFile, Reserve};

const PAGE_BYTES: usize = super::PAGE_BYTES as usize;
/// redb uses 320 bytes of its first page.
const KEPT_BYTES: usize = 1024;
const SHIFT_BYTES: u64 = HEADERS_BYTES - PAGE_BYTES as u64;

pub(crate) struct Storage {
    file: NamedFile,
    pub(crate) store: StoreId,
    reserve: Mutex<Arc<Reserve>>,
    head: Mutex<Head>,
    failure: OnceLock<Error>,
}

/// redb's first page.
struct Head {
    page: Vec<u8>,
    version: u32,
    sequence: u64,
    changed: bool,
}

impl Storage {
    pub(crate) fn create(file: NamedFile, store: StoreId) -> Result<Self> {
        file.resize(0)?;
        let header =
            Header { version: FORMAT_VERSION, store, sequence: 0, body: [].as_slice().into() };
        Ok(Self::new(file, header, Arc::default()))
    }

    pub(crate) fn open(file: NamedFile, magic: Magic, reserve: Arc<Reserve>) -> Result<Self> {
        // The newest header must be on the disk before the other copy is overwritten.
        file.sync()?;
        file.forget_cached_head();
        let header: Header<Blob> =
            header::decode(magic, &file.read(0, HEADERS_BYTES)?, file.path())?;
        if header.body.is_empty() {
            return Err(damaged(file.path(), "it is of a newer format than the journal"));
        }
        Ok(Self::new(file, header, reserve))
    }

    fn new(file: NamedFile, header: Header<Blob>, reserve: Arc<Reserve>) -> Self {
        let Header { version, store, sequence, body } = header;
        let mut page = body.to_vec();
        page.resize(PAGE_BYTES, 0);
        let head = Mutex::new(Head { page, version, sequence, changed: false });
        Self { file, store, reserve: reserve.into(), head, failure: OnceLock::new() }
    }

    /// Has later headers name this release's format. Until then they name the one that was found.
    pub(crate) fn upgrade(&self) {
        self.head.lock().version = FORMAT_VERSION;
    }

    fn reserve(&self) -> Arc<Reserve> {
        self.reserve.lock().clone()
    }

    pub(crate) fn set_reserve(&self, reserve: Arc<Reserve>) {
        *self.reserve.lock() = reserve;
    }

    pub(crate) fn path(&self) -> &Path {
        self.file.path()
    }

    pub(crate) fn allocated(&self) -> Result<u64> {
        self.file.allocated()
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

    fn sync(&self) -> Result<()> {
        let mut head = self.head.lock();
        if head.changed {
            let (kept, rest) = head.page.split_at(KEPT_BYTES);
            if rest.iter().any(|&byte| byte != 0) {
                return Err(damaged(self.path(), "redb wrote into its own header page"));
            }
            let (sector, offset) = header::encode(
                (CATALOG_MAGIC, head.version),
                self.store,
                head.sequence + 1,
                &Blob::from(kept),
            );
            self.reserve().cover(|| self.file.write_at(&sector, offset))?;
            (head.sequence, head.changed) = (head.sequence + 1, false);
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
        self.0.latched(|| self.0.reserve().cover(|| self.0.file.resize(len + SHIFT_BYTES)))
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
            self.0.reserve().cover(|| self.0.file.write_at(&sealed, offset + SHIFT_BYTES))
        })
    }
}

/// redb reads and writes either within its first page, or one whole page after it.
fn head_range(offset: u64, length: usize) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    Some(start..start.checked_add(length)?).filter(|range| range.end <= PAGE_BYTES)
}
