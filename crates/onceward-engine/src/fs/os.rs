use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Directory, File, Lock};

/// A directory of the operating system.
pub struct OsDirectory {
    path: PathBuf,
    writable: bool,
}

impl OsDirectory {
    /// The directory at `path`, which need not exist yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), writable: true }
    }

    /// The same, with files opened for reading only.
    pub fn read_only(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), writable: false }
    }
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
        // A compaction swaps the directory for another, and the old one's lock protects nothing.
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

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut options = OpenOptions::new();
        options.read(true).write(self.writable).create(self.writable).mode(0o600);
        Ok(Arc::new(OsFile(options.open(self.path.join(name))?)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn sync(&self) -> io::Result<()> {
        let directory = fs::File::open(&self.path)?;
        directory.sync_all()?;
        // Any ancestor may be as new as the store. One that we cannot read is not ours, and
        // neither is one on another device.
        let device = directory.metadata()?.dev();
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
            Err(rustix::io::Errno::OPNOTSUPP) => self.write_at(&vec![0; length as usize], offset),
            result => Ok(result?),
        }
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(out, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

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
