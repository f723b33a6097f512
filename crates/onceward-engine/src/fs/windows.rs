//! Files and directories on Windows, in place of `os.rs`.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Directory, File, FileId, LOCK_FILE, Lock};

/// Without `FILE_SHARE_DELETE`, nobody can remove or replace the file while it is open.
const FILE_SHARE_READ_AND_WRITE: u32 = 0x1 | 0x2;
/// Lets a directory be opened.
const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;

/// A directory of the operating system.
#[derive(Clone)]
pub struct OsDirectory {
    path: PathBuf,
    is_writable: bool,
}

impl OsDirectory {
    /// The directory at `path`, which need not exist yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        // An open store keeps creating files, also after the working directory has changed.
        let path = path.into();
        Self { path: std::path::absolute(&path).unwrap_or(path), is_writable: true }
    }

    /// The same, with files opened for reading only.
    pub fn read_only(path: impl Into<PathBuf>) -> Self {
        Self { is_writable: false, ..Self::new(path) }
    }

    /// It changes nothing here: the lock is on a file, which a network share locks for all hosts.
    #[must_use]
    pub fn allow_network(self) -> Self {
        self
    }

    fn options(&self) -> OpenOptions {
        OpenOptions::new().read(true).write(self.is_writable).clone()
    }
}

/// Windows sets no practical limit on handles.
pub(crate) fn lacks_descriptors(_: &dyn std::error::Error) -> bool {
    false
}

pub(crate) fn descriptors_max() -> Option<u64> {
    None
}

impl Directory for OsDirectory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn share(&self) -> Arc<dyn Directory> {
        Arc::new(self.clone())
    }

    fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.path)
    }

    fn try_lock(&self) -> io::Result<Lock> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).share_mode(FILE_SHARE_READ_AND_WRITE);
        let lock = options.open(self.path.join(LOCK_FILE))?;
        lock.try_lock()?;
        Ok(Box::new(lock))
    }

    /// The standard library gives no id here, so only a removal shows.
    fn file_id(&self, name: &str) -> io::Result<FileId> {
        fs::metadata(self.path.join(name)).map(|_| FileId::default())
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.options().create(self.is_writable).open(self.path.join(name)).map(file)
    }

    fn open_existing(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.options().open(self.path.join(name)).map(file)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.options().custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(&self.path)?.sync_all()
    }
}

struct OsFile(fs::File);

pub(super) fn file(file: fs::File) -> Arc<dyn File> {
    Arc::new(OsFile(file))
}

/// Repeats a read or a write, which is told how much is done, until `length` bytes are.
fn transfer(
    length: usize,
    if_stuck: io::ErrorKind,
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < length {
        done += Some(step(done)?).filter(|&count| count > 0).ok_or(if_stuck)?;
    }
    Ok(())
}

impl File for OsFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    /// A file has holes only if it asks for them.
    fn allocated(&self) -> io::Result<u64> {
        self.size()
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.set_len(size)
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        transfer(out.len(), io::ErrorKind::UnexpectedEof, |done| {
            self.0.seek_read(&mut out[done..], offset + done as u64)
        })
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        transfer(bytes.len(), io::ErrorKind::WriteZero, |done| {
            self.0.seek_write(&bytes[done..], offset + done as u64)
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }
}
