//! The simulated disk behind the engine's file traits.

use std::io;
use std::path::Path;
use std::sync::Arc;

use onceward_engine::fs::{Directory, File, Lock};
use parking_lot::MutexGuard;

use super::inode::{Inode, SECTOR};
use super::{NameChange, Operation, SimDisk, State, random_outcome};

fn outcome(failed: bool) -> io::Result<()> {
    if failed { Err(io::Error::other("simulated fault")) } else { Ok(()) }
}

impl SimDisk {
    fn begin(
        &self,
        life: u64,
        operation: Operation,
        name: &str,
        detail: usize,
    ) -> io::Result<(MutexGuard<'_, State>, bool)> {
        let hook = self.0.lock().hook.clone();
        let asked = hook.and_then(|hook| hook(operation, name));
        let mut state = self.0.lock();
        let fails = state.begin(life, operation, detail, asked)?;
        let reads_a_record = name.starts_with("results-")
            && matches!(operation, Operation::Read | Operation::Directory);
        state.halted |= fails && reads_a_record && state.halts_on_failed_lookup;
        Ok((state, fails))
    }

    fn handle(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let state = self.0.lock();
        let inode = *state.names.get(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(Arc::new(SimFile { disk: self.clone(), name: name.into(), inode, life: state.life }))
    }

    /// A directory operation that fails may have taken effect all the same.
    fn in_directory(&self, name: &str, effect: impl FnOnce(&mut State)) -> io::Result<()> {
        let life = self.1.unwrap_or_else(|| self.0.lock().life);
        let (mut state, fails) = self.begin(life, Operation::Directory, name, 0)?;
        if !fails || state.rng.bool() {
            effect(&mut state);
        }
        outcome(fails)
    }
}

struct SimLock(SimDisk, u64);

impl Drop for SimLock {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.locked &= state.life != self.1;
    }
}

impl Directory for SimDisk {
    fn path(&self) -> &Path {
        Path::new("(simulated)")
    }

    /// The handle dies with the process that has it now.
    fn share(&self) -> Arc<dyn Directory> {
        Arc::new(Self(self.0.clone(), self.1.or(Some(self.0.lock().life))))
    }

    fn create(&self) -> io::Result<()> {
        self.in_directory("", |_| {})
    }

    fn try_lock(&self) -> io::Result<Lock> {
        let mut state = self.0.lock();
        if std::mem::replace(&mut state.locked, true) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(SimLock(self.clone(), state.life)))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.in_directory("", |_| {})?;
        Ok(self.0.lock().names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.in_directory(name, |state| {
            if !state.names.contains_key(name) {
                state.names.insert(name.into(), state.inodes.len());
                state.unsynced_names.push(NameChange::Create(name.into(), state.inodes.len()));
                state.inodes.push(Inode::default());
            }
        })?;
        self.handle(name)
    }

    fn open_existing(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.in_directory(name, |_| {}).and_then(|()| self.handle(name))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.in_directory("", |state| {
            state.names.remove(name).expect("the engine removes only a file that exists");
            state.unsynced_names.push(NameChange::Remove(name.into()));
        })
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.in_directory("", |state| {
            let inode = state.names.remove(from).expect("the engine renames only its own file");
            state.names.insert(to.into(), inode);
            state.unsynced_names.push(NameChange::Rename(from.into(), to.into(), inode));
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.in_directory("", |state| {
            state.synced_names = state.names.clone();
            state.unsynced_names.clear();
        })
    }
}

struct SimFile {
    disk: SimDisk,
    name: String,
    inode: usize,
    life: u64,
}

impl SimFile {
    fn begin(
        &self,
        operation: Operation,
        detail: u64,
    ) -> io::Result<(MutexGuard<'_, State>, bool)> {
        self.disk.begin(self.life, operation, &self.name, detail as usize)
    }
}

impl File for SimFile {
    fn size(&self) -> io::Result<u64> {
        let (state, fails) = self.begin(Operation::Read, 0)?;
        outcome(fails).map(|()| state.inodes[self.inode].size as u64)
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok((self.disk.0.lock().inodes[self.inode].cache.len() * SECTOR) as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        let (mut state, fails) = self.begin(Operation::Resize, size)?;
        if !fails || state.rng.bool() {
            state.inodes[self.inode].resize(size as usize);
        }
        outcome(fails)
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let (state, fails) = self.begin(Operation::Read, offset)?;
        let inode = &state.inodes[self.inode];
        if offset.saturating_add(out.len() as u64) > inode.size as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        outcome(fails).map(|()| inode.read(out, offset as usize))
    }

    fn read_cached_at(&self, out: &mut [u8], offset: u64) -> bool {
        let is_cached = self.disk.0.lock().rng.bool();
        is_cached && self.read_at(out, offset).is_ok()
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (mut state, fails) = self.begin(Operation::Write, offset)?;
        let length = if fails { state.rng.usize(..=bytes.len()) } else { bytes.len() };
        let free_sectors = state.capacity_sectors.saturating_sub(state.used_sectors());
        if state.inodes[self.inode].write(&bytes[..length], offset as usize, free_sectors) < length
        {
            state.faults += 1;
            return Err(io::ErrorKind::StorageFull.into());
        }
        outcome(fails)
    }

    fn sync(&self) -> io::Result<()> {
        let (mut state, fails) = self.begin(Operation::Sync, self.inode as u64)?;
        let state = &mut *state;
        let inode = &mut state.inodes[self.inode];
        if !fails {
            inode.sync();
        } else if !state.halted {
            inode.write_back_badly(&mut state.rng, &mut random_outcome);
        }
        outcome(fails)
    }

    fn forget_cached_head(&self) {
        let mut state = self.disk.0.lock();
        (0..2).for_each(|sector| state.inodes[self.inode].forget_cached(sector));
    }
}
