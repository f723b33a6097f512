use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{Directory, File, FileSystem, Lock};

const PAGE_BYTES: usize = 4096;

type Files = BTreeMap<String, Option<Arc<dyn File>>>;
type CreateScratch = fn() -> io::Result<std::fs::File>;

/// Files in memory, optionally on top of a directory that is only ever read.
///
/// Without one it is the in-memory store. With one, recovery can run and leave no trace.
#[derive(Clone, Default)]
pub struct MemoryDirectory {
    base: Option<Arc<dyn Directory>>,
    scratch: Option<CreateScratch>,
    /// What was opened or changed. `None` hides a file of the base.
    files: Arc<Mutex<Files>>,
}

impl MemoryDirectory {
    /// Shows the files of `base`, and keeps all changes to itself.
    pub fn over(base: impl Directory) -> Self {
        Self::over_shared(base.share())
    }

    pub(crate) fn over_shared(base: Arc<dyn Directory>) -> Self {
        Self { base: Some(base), ..Self::default() }
    }

    /// Keeps each new file in a temporary one, for when they may be too large for memory.
    pub fn with_scratch(self, create: CreateScratch) -> Self {
        Self { scratch: Some(create), ..self }
    }

    fn open_in_base(&self, name: &str) -> io::Result<Option<Arc<dyn File>>> {
        match self.base.as_ref().map(|base| base.open_existing(name)).transpose() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened,
        }
    }
}

impl Directory for MemoryDirectory {
    fn path(&self) -> &Path {
        self.base.as_ref().map_or(Path::new("(memory)"), |base| base.path())
    }

    fn share(&self) -> Arc<dyn Directory> {
        Arc::new(self.clone())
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

    fn is_locked(&self, name: &str) -> io::Result<bool> {
        self.base.as_ref().map_or(Ok(false), |base| base.is_locked(name))
    }

    fn file_system(&self) -> FileSystem {
        FileSystem::Memory
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = self.base.as_ref().map_or(Ok(Vec::new()), |base| base.list())?;
        let files = self.files.lock();
        names.retain(|name| !files.contains_key(name));
        names.extend(files.iter().filter(|(_, file)| file.is_some()).map(|(name, _)| name.clone()));
        Ok(names)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut files = self.files.lock();
        let in_base = match files.get(name) {
            Some(Some(file)) => return Ok(file.clone()),
            Some(None) => None,
            None => self.open_in_base(name)?,
        };
        let file = match (in_base, &self.scratch) {
            (None, Some(create_scratch)) => super::os::file(create_scratch()?),
            (in_base, _) => {
                let size = in_base.as_ref().map_or(Ok(0), |file| file.size())?;
                let base = in_base.and(self.base.clone()).map(|base| (base, name.to_owned()));
                let contents =
                    RwLock::new(Contents { size, base_size: size, pages: BTreeMap::new() });
                Arc::new(MemoryFile { base, contents })
            }
        };
        files.insert(name.to_owned(), Some(file.clone()));
        Ok(file)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let file = self.open_existing(from)?;
        self.files.lock().extend([(from.to_owned(), None), (to.to_owned(), Some(file))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut files = self.files.lock();
        drop(if self.base.is_some() {
            files.insert(name.to_owned(), None)
        } else {
            files.remove(name)
        });
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

struct MemoryFile {
    /// It is opened for each read, so that a store of many files takes few descriptors.
    base: Option<(Arc<dyn Directory>, String)>,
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
        let base = self.base.as_ref().filter(|_| shown > 0);
        base.map_or(Ok(()), |(base, name)| {
            base.open_existing(name)?.read_at(&mut out[..shown], offset)
        })
    }
}

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.contents.read().size)
    }

    fn allocated(&self) -> io::Result<u64> {
        let own = || Ok((self.contents.read().pages.len() * PAGE_BYTES) as u64);
        self.base.as_ref().map_or_else(own, |(base, name)| base.open_existing(name)?.allocated())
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

    fn read_cached_at(&self, out: &mut [u8], offset: u64) -> bool {
        self.base.is_none() && self.read_at(out, offset).is_ok()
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
