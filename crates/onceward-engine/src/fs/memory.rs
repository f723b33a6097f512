use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{Directory, File, Lock};

const PAGE_BYTES: usize = 4096;

/// Files in memory, optionally on top of a directory that is only ever read.
///
/// Without one it is the in-memory store. With one, recovery can run and leave no trace.
#[derive(Default)]
pub struct MemoryDirectory {
    base: Option<Box<dyn Directory>>,
    files: Mutex<BTreeMap<String, Arc<MemoryFile>>>,
}

impl MemoryDirectory {
    /// Shows the files of `base`, and keeps all changes to itself.
    pub fn over(base: impl Directory) -> Self {
        Self { base: Some(Box::new(base)), files: Mutex::default() }
    }

    fn base_names(&self) -> io::Result<Vec<String>> {
        self.base.as_ref().map_or(Ok(Vec::new()), |base| base.list())
    }
}

impl Directory for MemoryDirectory {
    fn path(&self) -> &Path {
        self.base.as_ref().map_or(Path::new("(memory)"), |base| base.path())
    }

    fn create(&self) -> io::Result<()> {
        Ok(())
    }

    fn try_lock(&self) -> io::Result<Lock> {
        self.base.as_ref().map_or(Ok(Box::new(())), |base| base.try_lock())
    }

    fn holder(&self) -> Option<u32> {
        self.base.as_ref()?.holder()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.base_names()?.into_iter().chain(self.files.lock().keys().cloned()).collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut files = self.files.lock();
        if let Some(file) = files.get(name) {
            return Ok(file.clone());
        }
        let base = match &self.base {
            Some(base) if self.base_names()?.iter().any(|known| known == name) => {
                Some(base.open(name)?)
            }
            _ => None,
        };
        let size = base.as_ref().map_or(Ok(0), |base| base.size())?;
        let contents = RwLock::new(Contents { size, base_size: size, pages: BTreeMap::new() });
        let file = Arc::new(MemoryFile { base, contents });
        files.insert(name.to_owned(), file.clone());
        Ok(file)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut files = self.files.lock();
        let file = files.remove(from).ok_or(io::ErrorKind::NotFound)?;
        files.insert(to.to_owned(), file);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

struct MemoryFile {
    base: Option<Arc<dyn File>>,
    contents: RwLock<Contents>,
}

struct Contents {
    size: u64,
    /// How much of the base file still shows through.
    base_size: u64,
    pages: BTreeMap<u64, Box<[u8]>>,
}

/// Cuts a transfer at page boundaries: the page's number, the range in it, the range in the buffer.
fn pieces(offset: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let position = offset + done as u64;
        let within = (position % PAGE_BYTES as u64) as usize;
        let count = (PAGE_BYTES - within).min(length - done);
        done += count;
        (count > 0)
            .then(|| (position / PAGE_BYTES as u64, within..within + count, done - count..done))
    })
}

impl MemoryFile {
    fn read_base(&self, base_size: u64, out: &mut [u8], offset: u64) -> io::Result<()> {
        let shown = base_size.saturating_sub(offset).min(out.len() as u64) as usize;
        out[shown..].fill(0);
        self.base.as_ref().map_or(Ok(()), |base| base.read_at(&mut out[..shown], offset))
    }
}

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.contents.read().size)
    }

    fn allocated(&self) -> io::Result<u64> {
        let own = || Ok((self.contents.read().pages.len() * PAGE_BYTES) as u64);
        self.base.as_ref().map_or_else(own, |base| base.allocated())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        let mut contents = self.contents.write();
        contents.size = size;
        contents.base_size = contents.base_size.min(size);
        contents.pages.split_off(&size.div_ceil(PAGE_BYTES as u64));
        if let Some(last) = contents.pages.get_mut(&(size / PAGE_BYTES as u64)) {
            last[(size % PAGE_BYTES as u64) as usize..].fill(0);
        }
        Ok(())
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        self.resize(self.size()?.max(offset + length))
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let contents = self.contents.read();
        if offset.saturating_add(out.len() as u64) > contents.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.read_base(contents.base_size, out, offset)?;
        for (number, within, part) in pieces(offset, out.len()) {
            if let Some(page) = contents.pages.get(&number) {
                out[part].copy_from_slice(&page[within]);
            }
        }
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let contents = &mut *self.contents.write();
        for (number, within, part) in pieces(offset, bytes.len()) {
            if let Some(page) = contents.pages.get_mut(&number) {
                page[within].copy_from_slice(&bytes[part]);
                continue;
            }
            let mut page: Box<[u8]> = vec![0; PAGE_BYTES].into();
            self.read_base(contents.base_size, &mut page, number * PAGE_BYTES as u64)?;
            if page[within.clone()] != bytes[part.clone()] {
                page[within].copy_from_slice(&bytes[part]);
                contents.pages.insert(number, page);
            }
        }
        contents.size = contents.size.max(offset + bytes.len() as u64);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
