//! A disk that loses what a real one may lose, and fails where it is told to.

mod handle;
mod inode;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use fastrand::Rng;
pub use inode::AfterCut;
use inode::{Inode, SECTOR};
use parking_lot::Mutex;

/// What happens at a chosen I/O operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The process stops there: the operation may be half done, and no later one has any effect.
    Halt,
    /// That one operation fails. A write may be short; a sync leaves its pages clean but unwritten.
    Fail,
}

/// The kinds of I/O operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Opening, listing, renaming or syncing in the directory.
    Directory,
    /// Reading.
    Read,
    /// Writing or allocating.
    Write,
    /// Setting a length.
    Resize,
    /// Syncing a file.
    Sync,
}

type Hook = Arc<dyn Fn(Operation, &str) -> Option<Fault> + Send + Sync>;

/// One directory on a simulated disk. Clones share it. A store's own handle also names its life.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<State>>, Option<u64>);

#[derive(Clone)]
enum NameChange {
    Create(String, usize),
    Rename(String, String, usize),
    Remove(String),
}

#[derive(Clone)]
struct State {
    rng: Rng,
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    unsynced_names: Vec<NameChange>,
    capacity_sectors: usize,
    /// Handles of an earlier life are dead.
    life: u64,
    halted: bool,
    locked: bool,
    operations: u64,
    /// A digest of all operations, which shows that a run repeats exactly.
    trace: u64,
    planned: Option<(u64, Fault)>,
    faults: u64,
    halts_on_failed_lookup: bool,
    hook: Option<Hook>,
}

impl SimDisk {
    /// An empty disk whose whims follow `seed`.
    pub fn new(seed: u64) -> Self {
        Self(
            Arc::new(Mutex::new(State {
                rng: Rng::with_seed(seed),
                inodes: Vec::new(),
                names: BTreeMap::new(),
                synced_names: BTreeMap::new(),
                unsynced_names: Vec::new(),
                capacity_sectors: usize::MAX,
                life: 0,
                halted: false,
                locked: false,
                operations: 0,
                trace: 0,
                planned: None,
                faults: 0,
                halts_on_failed_lookup: false,
                hook: None,
            })),
            None,
        )
    }

    /// An independent copy of the disk as it is now, which no process has open.
    pub fn fork(&self) -> Self {
        let fork = Self(
            Arc::new(Mutex::new(State { hook: None, planned: None, ..self.0.lock().clone() })),
            None,
        );
        fork.kill();
        fork
    }

    /// How many I/O operations there have been.
    pub fn operations(&self) -> u64 {
        self.0.lock().operations
    }

    /// A digest of them.
    pub fn trace(&self) -> u64 {
        self.0.lock().trace
    }

    /// How many faults have struck, a full disk included.
    pub fn faults(&self) -> u64 {
        self.0.lock().faults
    }

    /// Whether a [`Fault::Halt`] has struck in this life.
    pub fn is_halted(&self) -> bool {
        self.0.lock().halted
    }

    /// Has `fault` strike after this many more operations.
    pub fn plan(&self, after_operations: u64, fault: Fault) {
        let mut state = self.0.lock();
        state.planned = Some((state.operations + after_operations, fault));
    }

    /// Has later faults and power cuts follow another seed.
    pub fn reseed(&self, seed: u64) {
        self.0.lock().rng.seed(seed);
    }

    /// Stops the process when a read of an archive file fails. The store would go on without that
    /// one call, which a model of calls in flight cannot follow.
    pub fn halt_on_failed_lookup(&self) {
        self.0.lock().halts_on_failed_lookup = true;
    }

    /// Calls off the planned fault.
    pub fn cancel_plan(&self) {
        self.0.lock().planned = None;
    }

    /// Calls `hook` before each operation, with its file's name. It may block, or ask for a fault.
    pub fn set_hook(
        &self,
        hook: impl Fn(Operation, &str) -> Option<Fault> + Send + Sync + 'static,
    ) {
        self.0.lock().hook = Some(Arc::new(hook));
    }

    /// Leaves this much space free, or lifts the limit.
    pub fn set_free_bytes(&self, bytes: Option<usize>) {
        let mut state = self.0.lock();
        state.capacity_sectors =
            bytes.map_or(usize::MAX, |bytes| state.used_sectors() + bytes / SECTOR);
    }

    /// Ends the process, as `kill -9` does. The page cache survives.
    pub fn kill(&self) {
        let mut state = self.0.lock();
        state.life += 1;
        (state.halted, state.locked) = (false, false);
    }

    /// Cuts the power. Each unsynced sector, length and name is kept, dropped or garbled at random.
    pub fn power_cut(&self) {
        let mood = self.0.lock().rng.u8(..4);
        self.cut(&mut |rng| match (mood, rng.u8(..8)) {
            (0, 1..) => AfterCut::Kept,
            (1, _) => AfterCut::Dropped,
            _ => random_outcome(rng),
        });
    }

    /// How many sectors a power cut would put at risk.
    pub fn unsynced_sectors(&self) -> usize {
        self.0.lock().inodes.iter().map(|inode| inode.dirty.len()).sum()
    }

    /// Cuts the power, with a chosen outcome for each unsynced sector in turn.
    pub fn power_cut_with(&self, mut outcomes: impl Iterator<Item = AfterCut>) {
        self.cut(&mut |_| outcomes.next().expect("a outcome for each unsynced sector"));
    }

    fn cut(&self, outcome: &mut dyn FnMut(&mut Rng) -> AfterCut) {
        self.kill();
        let state = &mut *self.0.lock();
        let free_sectors = state.capacity_sectors.saturating_sub(state.used_sectors());
        state.inodes.iter_mut().for_each(|inode| inode.power_cut(&mut state.rng, outcome));
        for change in
            std::mem::take(&mut state.unsynced_names).into_iter().filter(|_| state.rng.bool())
        {
            match change {
                NameChange::Create(name, inode) => state.synced_names.insert(name, inode),
                NameChange::Remove(name) => state.synced_names.remove(&name),
                NameChange::Rename(from, to, inode) => {
                    state.synced_names.remove(&from);
                    state.synced_names.insert(to, inode)
                }
            };
        }
        state.names = state.synced_names.clone();
        for (number, inode) in state.inodes.iter_mut().enumerate() {
            if !state.names.values().any(|&named| named == number) {
                *inode = Inode::default();
            }
        }
        // A real file system never reuses blocks whose release a power cut could undo.
        state.capacity_sectors =
            state.capacity_sectors.max(state.used_sectors().saturating_add(free_sectors));
    }

    /// The names of its files.
    pub fn names(&self) -> Vec<String> {
        self.0.lock().names.keys().cloned().collect()
    }

    /// A file's bytes.
    pub fn contents(&self, name: &str) -> Vec<u8> {
        let state = self.0.lock();
        let inode = &state.inodes[state.names[name]];
        let mut bytes = vec![0; inode.size];
        inode.read(&mut bytes, 0);
        bytes
    }

    /// The space that its files take.
    pub fn used_bytes(&self) -> usize {
        self.0.lock().used_sectors() * SECTOR
    }

    /// Whether the journal or an archive file has these bytes in it.
    pub fn has_in_records(&self, bytes: &[u8]) -> bool {
        let names = self.names().into_iter();
        let mut files = names.filter(|name| name == "journal" || name.starts_with("results-"));
        files.any(|name| memchr::memmem::find(&self.contents(&name), bytes).is_some())
    }

    /// Replaces or removes a file behind the store's back.
    pub fn replace(&self, name: &str, bytes: Option<&[u8]>) {
        let state = &mut *self.0.lock();
        state.names.remove(name);
        if let Some(bytes) = bytes {
            let mut inode = Inode::default();
            inode.write(bytes, 0, usize::MAX);
            inode.sync();
            state.names.insert(name.into(), state.inodes.len());
            state.inodes.push(inode);
        }
        state.synced_names = state.names.clone();
    }

    /// Inverts some bits of one byte, on the platter and in the cache.
    pub fn flip(&self, name: &str, offset: usize, mask: u8) {
        let state = &mut *self.0.lock();
        let inode = &mut state.inodes[state.names[name]];
        if offset < inode.size {
            let mut byte = [0];
            inode.read(&mut byte, offset);
            inode.write(&[byte[0] ^ mask], offset, usize::MAX);
            inode.sync();
        }
    }
}

fn random_outcome(rng: &mut Rng) -> AfterCut {
    [AfterCut::Kept, AfterCut::Dropped, AfterCut::Garbled][rng.usize(..3)]
}

impl State {
    fn used_sectors(&self) -> usize {
        self.names.values().map(|&inode| self.inodes[inode].cache.len()).sum()
    }

    /// Counts an operation, and says whether it must fail.
    fn begin(
        &mut self,
        life: u64,
        operation: Operation,
        detail: usize,
        asked: Option<Fault>,
    ) -> io::Result<bool> {
        if life != self.life || self.halted {
            return Err(io::Error::other("the simulated process is dead"));
        }
        let due = self.planned.take_if(|(at, _)| *at <= self.operations).map(|(_, fault)| fault);
        self.operations += 1;
        self.trace =
            (self.trace ^ (detail as u64) << 3 ^ operation as u64).wrapping_mul(0x0100_0000_01b3);
        let fault = due.or(asked);
        self.halted = fault == Some(Fault::Halt);
        self.faults += u64::from(fault.is_some());
        Ok(fault.is_some())
    }
}
