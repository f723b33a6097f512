//! All file access, behind two small traits, so that a simulated disk can stand in.

mod file_system;
mod memory;
#[cfg_attr(windows, path = "windows.rs")]
mod os;
mod presence;
mod reserve;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use file_system::FileSystem;
pub use memory::MemoryDirectory;
use onceward_core::Result;
pub use os::OsDirectory;
pub(crate) use os::{descriptors_max, lacks_descriptors};
pub(crate) use presence::Presence;
pub(crate) use reserve::Reserve;

use crate::base::fault::{damaged, io_error};

/// The unit that a disk may lose or garble at a power cut.
pub const SECTOR_BYTES: u64 = 4096;

/// Windows cannot lock a directory, and locks this file in it.
pub(crate) const LOCK_FILE: &str = "onceward.lock";

/// Holds a directory's lock until it is dropped.
pub type Lock = Box<dyn Send + Sync>;

/// Tells a file from one that has taken its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileId(u64);

/// The directory of one store.
pub trait Directory: Send + Sync + 'static {
    /// The path to show in errors.
    fn path(&self) -> &Path;
    /// Another handle to it, which an open store keeps.
    fn share(&self) -> Arc<dyn Directory>;
    /// Creates it, for its owner alone, unless it exists.
    fn create(&self) -> io::Result<()>;
    /// Takes its lock, or fails with `WouldBlock`.
    fn try_lock(&self) -> io::Result<Lock>;
    /// The process that holds the lock, if the system tells.
    fn holder(&self) -> Option<u32> {
        None
    }
    /// Whether some process holds the lock of this file.
    fn is_locked(&self, _name: &str) -> io::Result<bool> {
        Ok(false)
    }
    /// What it is on.
    fn file_system(&self) -> FileSystem {
        FileSystem::Disk
    }
    /// Which file has this name now, or `NotFound`. The default suits files that nobody else can reach.
    fn file_id(&self, _name: &str) -> io::Result<FileId> {
        Ok(FileId::default())
    }
    /// The names in it.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Opens a file, which it creates if there is none.
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;
    /// Opens a file, or fails with `NotFound`.
    fn open_existing(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let exists = self.list()?.iter().any(|known| known == name);
        if exists { self.open(name) } else { Err(io::ErrorKind::NotFound.into()) }
    }
    /// Renames a file, and replaces any that has the new name.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file. Handles to it stay valid.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes its names durable.
    fn sync(&self) -> io::Result<()>;
    /// Makes the path to it durable, which may be as new as the store.
    fn sync_ancestors(&self) -> io::Result<()> {
        Ok(())
    }
    /// The free space of its disk, if the system tells.
    fn free_bytes(&self) -> Option<u64> {
        None
    }
}

pub(crate) fn in_directory<T>(
    directory: &dyn Directory,
    action: &str,
    result: io::Result<T>,
) -> Result<T> {
    result.map_err(|error| io_error(action, directory.path(), error))
}

/// An open file.
pub trait File: Send + Sync + 'static {
    /// Its length.
    fn size(&self) -> io::Result<u64>;
    /// The bytes of disk that it takes, which holes do not.
    fn allocated(&self) -> io::Result<u64>;
    /// Cuts it, or extends it with a hole.
    fn resize(&self, size: u64) -> io::Result<()>;
    /// Extends it by real disk blocks.
    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        self.write_at(&vec![0; length as usize], offset)
    }
    /// Fills `out`, or fails with `UnexpectedEof`.
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()>;
    /// Fills `out` if that needs no wait for the disk, and says whether it did.
    fn read_cached_at(&self, _out: &mut [u8], _offset: u64) -> bool {
        false
    }
    /// Writes all of `bytes`.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Makes its contents and length durable.
    fn sync(&self) -> io::Result<()>;
    /// Has the next read of its first two sectors come from the disk. After a failed sync, the
    /// page cache may show bytes that the disk never took.
    fn forget_cached_head(&self) {}
}

/// A file whose errors name it.
pub(crate) struct NamedFile {
    file: Arc<dyn File>,
    path: PathBuf,
}

impl NamedFile {
    pub(crate) fn open(directory: &dyn Directory, name: &str) -> Result<Self> {
        let path = directory.path().join(name);
        let file = directory.open(name).map_err(|error| io_error("open", &path, error))?;
        Ok(Self { file, path })
    }

    pub(crate) fn open_existing(directory: &dyn Directory, name: &str) -> Result<Self> {
        let path = directory.path().join(name);
        match directory.open_existing(name) {
            Ok(file) => Ok(Self { file, path }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(damaged(&path, "the file is missing"))
            }
            Err(error) => Err(io_error("open", &path, error)),
        }
    }

    /// For a file that will be renamed.
    pub(crate) fn shown_as(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    fn named<T>(&self, action: &str, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| io_error(action, &self.path, error))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn size(&self) -> Result<u64> {
        self.named("measure", self.file.size())
    }

    pub(crate) fn allocated(&self) -> Result<u64> {
        self.named("measure", self.file.allocated())
    }

    pub(crate) fn resize(&self, size: u64) -> Result<()> {
        self.named("resize", self.file.resize(size))
    }

    pub(crate) fn allocate(&self, offset: u64, length: u64) -> Result<()> {
        self.named("extend", self.file.allocate(offset, length))
    }

    pub(crate) fn read_at(&self, out: &mut [u8], offset: u64) -> Result<()> {
        self.named("read", self.file.read_at(out, offset))
    }

    pub(crate) fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.read_at(&mut bytes, offset).map(|()| bytes)
    }

    /// Reads with zeros for each sector that is missing or unreadable.
    pub(crate) fn read_what_is_left(&self, offset: u64, length: u64) -> Vec<u8> {
        self.read(offset, length).unwrap_or_else(|_| {
            let starts = (offset..offset + length).step_by(SECTOR_BYTES as usize);
            let read = |start| {
                self.read(start, SECTOR_BYTES).unwrap_or_else(|_| vec![0; SECTOR_BYTES as usize])
            };
            starts.flat_map(read).take(length as usize).collect()
        })
    }

    pub(crate) fn read_cached_at(&self, out: &mut [u8], offset: u64) -> bool {
        self.file.read_cached_at(out, offset)
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.named("write", self.file.write_at(bytes, offset))
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.named("sync", self.file.sync())
    }

    pub(crate) fn forget_cached_head(&self) {
        self.file.forget_cached_head();
    }
}
