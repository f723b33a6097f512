use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use super::{Directory, File, FileId, FileSystem, Lock, file_system};

/// A directory of the operating system.
#[derive(Clone)]
pub struct OsDirectory {
    path: PathBuf,
    access: OFlags,
    /// An open store keeps creating files. With this they go into its own directory even if that
    /// was renamed, or the working directory changed.
    held: Option<Arc<fs::File>>,
    allows_network: bool,
}

impl OsDirectory {
    /// The directory at `path`, which need not exist yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), access: OFlags::RDWR, held: None, allows_network: false }
    }

    /// The same, with files opened for reading only.
    pub fn read_only(path: impl Into<PathBuf>) -> Self {
        Self { access: OFlags::RDONLY, ..Self::new(path) }
    }

    /// The same, for a caller who knows that no other host opens it.
    #[must_use]
    pub fn allow_network(self) -> Self {
        Self { allows_network: true, ..self }
    }

    /// The same, at a path that does not depend on the working directory.
    pub fn made_absolute(self) -> io::Result<Self> {
        Ok(Self { path: std::path::absolute(&self.path)?, ..self })
    }

    fn locate(&self, name: &str) -> (BorrowedFd<'_>, PathBuf) {
        self.held
            .as_ref()
            .map_or_else(|| (CWD, self.path.join(name)), |held| (held.as_fd(), name.into()))
    }

    fn create_file(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let (directory, path) = self.locate(name);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let created: fs::File =
            rustix::fs::openat(directory, path, flags, Mode::RUSR | Mode::WUSR)?.into();
        // The tool may run as root, and the service must still be able to open what it creates.
        if let Ok(journal) = fs::metadata(self.path.join("journal"))
            && journal.uid() != 0
            && created.metadata()?.uid() == 0
        {
            std::os::unix::fs::fchown(&created, Some(journal.uid()), Some(journal.gid()))?;
        }
        Ok(file(created))
    }
}

/// Whether the process or the system has run out of file descriptors.
pub(crate) fn lacks_descriptors(error: &dyn std::error::Error) -> bool {
    let cause =
        error.source().and_then(|source| source.downcast_ref()).and_then(Errno::from_io_error);
    matches!(cause, Some(Errno::MFILE | Errno::NFILE))
}

/// How many files the process may have open.
pub(crate) fn descriptors_max() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current
}

struct Flock(fs::File);

impl Drop for Flock {
    fn drop(&mut self) {
        // Closing is not enough while a child that was just forked shares the descriptor.
        let _ = self.0.unlock();
    }
}

impl Directory for OsDirectory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn share(&self) -> Arc<dyn Directory> {
        let hold = || fs::File::open(&self.path).ok().map(Arc::new);
        Arc::new(Self { held: self.held.clone().or_else(hold), ..self.clone() })
    }

    fn create(&self) -> io::Result<()> {
        if let Some(parent) = self.path.parent() {
            fs::create_dir_all(parent)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    /// Locks the directory itself, so there is no lock file that someone could delete.
    fn try_lock(&self) -> io::Result<Lock> {
        let directory = fs::File::open(&self.path)?;
        directory.try_lock()?;
        // Format 1's `compact` swaps the directory for another, and the old one's lock protects nothing.
        if directory.metadata()?.ino() != fs::metadata(&self.path)?.ino() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(Flock(directory)))
    }

    fn holder(&self) -> Option<u32> {
        let metadata = fs::metadata(&self.path).ok()?;
        let device = metadata.dev() as rustix::fs::Dev;
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let file = format!("{major:02x}:{minor:02x}:{}", metadata.ino());
        // Lines read "1: FLOCK ADVISORY WRITE <pid> <major>:<minor>:<inode> 0 EOF".
        fs::read_to_string("/proc/locks").ok()?.lines().find_map(|line| {
            let mut fields = line.split_whitespace().skip(4);
            let pid = fields.next()?.parse().ok()?;
            (fields.next()? == file).then_some(pid)
        })
    }

    /// It asks for a shared lock, so that two who ask do not take each other for the holder.
    fn is_locked(&self, name: &str) -> io::Result<bool> {
        match fs::File::open(self.path.join(name)).and_then(|file| Ok(file.try_lock_shared()?)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(false),
        }
    }

    fn file_system(&self) -> FileSystem {
        match file_system::of(&self.path) {
            FileSystem::Network(_) if self.allows_network => FileSystem::Disk,
            found => found,
        }
    }

    fn file_id(&self, name: &str) -> io::Result<FileId> {
        let (directory, path) = self.locate(name);
        Ok(FileId(rustix::fs::statat(directory, path, AtFlags::empty())?.st_ino as _))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        match self.open_existing(name) {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && self.access == OFlags::RDWR =>
            {
                self.create_file(name)
            }
            opened => opened,
        }
    }

    fn open_existing(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let (directory, path) = self.locate(name);
        Ok(file(
            rustix::fs::openat(directory, path, self.access | OFlags::CLOEXEC, Mode::empty())?
                .into(),
        ))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let (directory, path) = self.locate(name);
        match rustix::fs::unlinkat(directory, path, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        rustix::fs::statvfs(&self.path).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let ((directory, from), (_, to)) = (self.locate(from), self.locate(to));
        Ok(rustix::fs::renameat(directory, from, directory, to)?)
    }

    fn sync(&self) -> io::Result<()> {
        self.held
            .as_ref()
            .map_or_else(|| fs::File::open(&self.path)?.sync_all(), |held| held.sync_all())
    }

    fn sync_ancestors(&self) -> io::Result<()> {
        // One that we cannot read is not ours, and neither is one on another device.
        let device = fs::metadata(&self.path)?.dev();
        for ancestor in self.path.canonicalize()?.ancestors().skip(1) {
            match fs::File::open(ancestor) {
                Ok(ancestor) if ancestor.metadata()?.dev() == device => ancestor.sync_all()?,
                _ => break,
            }
        }
        Ok(())
    }
}

struct OsFile(fs::File);

pub(super) fn file(file: fs::File) -> Arc<dyn File> {
    Arc::new(OsFile(file))
}

impl File for OsFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.blocks() * 512)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.set_len(size)
    }

    #[cfg(target_os = "linux")]
    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        match rustix::fs::fallocate(&self.0, rustix::fs::FallocateFlags::empty(), offset, length) {
            Err(Errno::OPNOTSUPP) => self.write_at(&vec![0; length as usize], offset),
            result => Ok(result?),
        }
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(out, offset)
    }

    #[cfg(target_os = "linux")]
    fn read_cached_at(&self, out: &mut [u8], offset: u64) -> bool {
        let (length, flags) = (out.len(), rustix::io::ReadWriteFlags::NOWAIT);
        rustix::io::preadv2(&self.0, &mut [io::IoSliceMut::new(out)], offset, flags) == Ok(length)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    /// On macOS the standard library uses `F_FULLFSYNC`, which also empties the drive's cache.
    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    #[cfg(target_os = "linux")]
    fn forget_cached_head(&self) {
        // The kernel drops only whole folios, and those are at most 2 MiB.
        let length = std::num::NonZeroU64::new(2 << 20);
        let _ = rustix::fs::fadvise(&self.0, 0, length, rustix::fs::Advice::DontNeed);
    }
}
