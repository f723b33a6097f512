//! Checkpointed records, in append-only files. Each file takes one window of expiry times, so that
//! expiry gives disk space back by deleting whole files. A frame never changes, but upkeep may copy
//! its record to another file.

mod append;
mod place;
mod windows;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub(crate) use append::{Appended, Appender, NewRecord, RowCopy};
use onceward_core::{Caller, Error, Record, Result, codec};
use parking_lot::{Mutex, RwLock};
pub(crate) use place::{FileSlot, Place};

use crate::base::fault::damaged;
use crate::format::directory::DirectoryEntry;
use crate::format::frame::{self, FileNumber, Location};
use crate::fs::{Directory, NamedFile, Reserve, descriptors_max, in_directory, lacks_descriptors};

/// A large store has hundreds of files. It keeps at most this many open, or a quarter of what the
/// process may have.
const OPEN_FILES_MAX: u64 = 96;
const DESCRIPTOR_WAIT_MAX: Duration = Duration::from_secs(60);

/// While a clone of this lives, the file is not deleted.
pub(crate) type Pinned = Arc<ArchiveFile>;

pub(crate) struct ArchiveFile {
    pub(crate) number: FileNumber,
    /// How much of it is synced.
    length: AtomicU64,
    handle: Mutex<Option<Arc<NamedFile>>>,
}

pub(crate) struct Archive {
    directory: Arc<dyn Directory>,
    reserve: Arc<Reserve>,
    files: RwLock<BTreeMap<FileSlot, Pinned>>,
    /// The files that have a handle, in the order of their opening.
    open: Mutex<VecDeque<Weak<ArchiveFile>>>,
    open_files_max: usize,
    /// Files that the catalog no longer names, and that a reader may still have pinned.
    retired: Mutex<Vec<Pinned>>,
}

impl Archive {
    pub(crate) fn new(directory: Arc<dyn Directory>, reserve: Arc<Reserve>) -> Self {
        Self {
            directory,
            reserve,
            files: RwLock::default(),
            open: Mutex::default(),
            open_files_max: OPEN_FILES_MAX.min(descriptors_max().unwrap_or(u64::MAX) / 4) as usize,
            retired: Mutex::default(),
        }
    }

    /// Makes a file known, with its committed length.
    pub(crate) fn add(&self, number: FileNumber, length: u64) -> Pinned {
        let file =
            Arc::new(ArchiveFile { number, length: length.into(), handle: Mutex::default() });
        self.files.write().insert(FileSlot::of(number), file.clone());
        file
    }

    /// Checks that a file has its committed length, and cuts off what a crash left after it.
    pub(crate) fn trim(&self, file: &Pinned) -> Result<()> {
        let (handle, length) = (self.handle(file)?, file.length.load(SeqCst));
        match handle.size()? {
            size if size < length => Err(damaged(handle.path(), "it was truncated")),
            size if size > length => handle.resize(length),
            _ => Ok(()),
        }
    }

    pub(crate) fn pin(&self, slot: FileSlot) -> Option<Pinned> {
        self.files.read().get(&slot).cloned()
    }

    pub(crate) fn pin_all(&self) -> BTreeMap<FileNumber, Pinned> {
        self.files.read().values().map(|file| (file.number, file.clone())).collect()
    }

    fn handle(&self, file: &Pinned) -> Result<Arc<NamedFile>> {
        if let Some(handle) = &*file.handle.lock() {
            return Ok(handle.clone());
        }
        let open_file = || NamedFile::open_existing(&*self.directory, &file.number.name());
        let handle = Arc::new(match open_file() {
            Err(error) if lacks_descriptors(&error) && self.close_files() => open_file()?,
            opened => opened?,
        });
        let mut open = self.open.lock();
        if file.handle.lock().replace(handle.clone()).is_none() {
            open.push_back(Arc::downgrade(file));
        }
        if open.len() > self.open_files_max {
            drop(open.pop_front().and_then(|oldest| oldest.upgrade()?.handle.lock().take()));
        }
        Ok(handle)
    }

    /// Repeats a call while the process is out of descriptors, and gives up the archive's own. A
    /// flood of connections then delays a checkpoint, where it would otherwise stop the store.
    fn with_descriptor<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            match call() {
                Err(error)
                    if lacks_descriptors(&error) && began.elapsed() < DESCRIPTOR_WAIT_MAX => {}
                result => return result,
            }
            if !self.close_files() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Says whether any was open.
    fn close_files(&self) -> bool {
        let open = std::mem::take(&mut *self.open.lock());
        open.iter().filter_map(|file| file.upgrade()?.handle.lock().take()).count() > 0
    }

    /// Reads one record. For an async caller it gives `None` where it would have to wait for the disk.
    pub(crate) fn read(
        &self,
        file: &Pinned,
        place: Place,
        caller: Caller,
    ) -> Result<Option<Record>> {
        let location = place.location(file.number);
        let offset = u64::from(location.offset);
        let left = file.length.load(SeqCst).saturating_sub(offset);
        let mut bytes = vec![0; place.frame_bytes_bound().min(left) as usize];
        if caller == Caller::Blocking {
            self.handle(file)?.read_at(&mut bytes, offset)?;
        } else {
            let handle = file.handle.lock().clone();
            if !handle.is_some_and(|handle| handle.read_cached_at(&mut bytes, offset)) {
                return Ok(None);
            }
        }
        self.decode(location, &bytes).map(Some)
    }

    /// Reads entries of one directory row, neighbours in one call. Shows `visit` each one's record
    /// and frame, or why it is unreadable.
    pub(crate) fn read_each(
        &self,
        file: &Pinned,
        entries: &[DirectoryEntry],
        visit: &mut impl FnMut(&DirectoryEntry, Result<(Record, &[u8])>) -> Result<()>,
    ) -> Result<()> {
        for run in entries.chunk_by(|one, next| one.end() == u64::from(next.location.offset)) {
            let start = u64::from(run[0].location.offset);
            match self
                .handle(file)
                .and_then(|handle| handle.read(start, run[run.len() - 1].end() - start))
            {
                Ok(bytes) => {
                    let mut rest = bytes.as_slice();
                    for entry in run {
                        let frame;
                        (frame, rest) = rest.split_at(entry.frame_bytes as usize);
                        visit(
                            entry,
                            self.decode(entry.location, frame).map(|record| (record, frame)),
                        )?;
                    }
                }
                Err(error) if run.len() == 1 => visit(&run[0], Err(error))?,
                // One bad sector must not cost the whole run.
                Err(_) => run.chunks(1).try_for_each(|one| self.read_each(file, one, visit))?,
            }
        }
        Ok(())
    }

    fn decode(&self, location: Location, bytes: &[u8]) -> Result<Record> {
        codec::decode(
            frame::decode(location, bytes)
                .ok_or_else(|| self.damaged(location, "fails its checksum"))?,
        )
    }

    pub(crate) fn damaged(&self, location: Location, what: &str) -> Error {
        let path = self.directory.path().join(location.file.name());
        damaged(&path, format!("the record at offset {} {what}", location.offset))
    }

    /// Call it once the catalog has committed that it no longer names the file.
    pub(crate) fn retire(&self, number: FileNumber) {
        let file = self.files.write().remove(&FileSlot::of(number));
        self.retired.lock().extend(file);
    }

    /// Deletes the retired files that nobody has pinned.
    pub(crate) fn delete_retired(&self) -> Result<()> {
        let unpinned: Vec<_> =
            self.retired.lock().extract_if(.., |file| Arc::strong_count(file) == 1).collect();
        for file in unpinned {
            in_directory(
                &*self.directory,
                "remove a file from",
                self.directory.remove(&file.number.name()),
            )?;
        }
        Ok(())
    }

    /// The files that wait for their last reader.
    pub(crate) fn retired(&self) -> Vec<FileNumber> {
        self.retired.lock().iter().map(|file| file.number).collect()
    }

    /// Whether the file is still on the disk.
    pub(crate) fn has(&self, number: FileNumber) -> bool {
        self.pin(FileSlot::of(number)).is_some_and(|file| file.number == number)
            || self.retired.lock().iter().any(|file| file.number == number)
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        let (files, retired) = (self.files.read(), self.retired.lock());
        files.values().chain(retired.iter()).map(|file| file.length.load(SeqCst)).sum()
    }
}
