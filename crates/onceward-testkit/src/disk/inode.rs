//! One file, as the page cache shows it and as the platter holds it.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

pub(super) const SECTOR: usize = onceward_engine::fs::SECTOR_BYTES as usize;
pub(super) type Sector = Arc<[u8; SECTOR]>;

/// What a power cut does to a sector that was written but not synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterCut {
    /// One of its writes reached the disk, not always the last.
    Kept,
    /// It holds what it held at the last sync.
    Dropped,
    /// Part or all of it is noise.
    Garbled,
}

#[derive(Clone, Default)]
pub(super) struct Inode {
    pub(super) cache: BTreeMap<usize, Sector>,
    pub(super) size: usize,
    pub(super) platter: BTreeMap<usize, Sector>,
    platter_size: usize,
    /// Each content that a sector has had since it was last synced.
    pub(super) dirty: BTreeMap<usize, Vec<Sector>>,
    unsynced_sizes: Vec<usize>,
}

impl Inode {
    pub(super) fn read(&self, out: &mut [u8], offset: usize) {
        let mut done = 0;
        while done < out.len() {
            let (number, within) = ((offset + done) / SECTOR, (offset + done) % SECTOR);
            let count = (SECTOR - within).min(out.len() - done);
            match self.cache.get(&number) {
                Some(sector) => out[done..][..count].copy_from_slice(&sector[within..][..count]),
                None => out[done..][..count].fill(0),
            }
            done += count;
        }
    }

    /// Writes until `free_sectors` run out, and returns how many bytes that was.
    pub(super) fn write(&mut self, bytes: &[u8], offset: usize, mut free_sectors: usize) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            let (number, within) = ((offset + done) / SECTOR, (offset + done) % SECTOR);
            if !self.cache.contains_key(&number) {
                let Some(left) = free_sectors.checked_sub(1) else { break };
                free_sectors = left;
            }
            let count = (SECTOR - within).min(bytes.len() - done);
            let sector = self.cache.entry(number).or_insert_with(|| Arc::new([0; SECTOR]));
            Arc::make_mut(sector)[within..][..count].copy_from_slice(&bytes[done..][..count]);
            self.dirty.entry(number).or_default().push(sector.clone());
            done += count;
        }
        if done > 0 && offset + done > self.size {
            self.resize(offset + done);
        }
        done
    }

    pub(super) fn resize(&mut self, size: usize) {
        let cut_off = size.next_multiple_of(SECTOR).min(self.size).saturating_sub(size);
        self.write(&vec![0; cut_off], size, usize::MAX);
        for number in self.cache.split_off(&size.div_ceil(SECTOR)).into_keys() {
            self.dirty.entry(number).or_default().push(Arc::new([0; SECTOR]));
        }
        self.size = size;
        self.unsynced_sizes.push(size);
    }

    pub(super) fn sync(&mut self) {
        for number in std::mem::take(&mut self.dirty).into_keys() {
            match self.cache.get(&number) {
                Some(sector) => self.platter.insert(number, sector.clone()),
                None => self.platter.remove(&number),
            };
        }
        self.platter_size = self.size;
        self.unsynced_sizes.clear();
    }

    /// Writes back some of the dirty sectors. All look clean afterwards, as after a failed sync.
    pub(super) fn write_back_badly(
        &mut self,
        rng: &mut Rng,
        outcome: &mut dyn FnMut(&mut Rng) -> AfterCut,
    ) {
        for (number, versions) in std::mem::take(&mut self.dirty) {
            let mut sector = versions
                [if rng.bool() { versions.len() - 1 } else { rng.usize(..versions.len()) }]
            .clone();
            match outcome(rng) {
                AfterCut::Dropped => continue,
                AfterCut::Kept => {}
                AfterCut::Garbled => {
                    let from = rng.usize(..SECTOR) >> rng.u8(..12);
                    rng.fill(&mut Arc::make_mut(&mut sector)[from..]);
                }
            }
            self.platter.insert(number, sector);
        }
    }

    pub(super) fn power_cut(
        &mut self,
        rng: &mut Rng,
        outcome: &mut dyn FnMut(&mut Rng) -> AfterCut,
    ) {
        self.write_back_badly(rng, outcome);
        let sizes = std::mem::take(&mut self.unsynced_sizes);
        self.size = sizes.get(rng.usize(..=sizes.len())).copied().unwrap_or(self.platter_size);
        self.platter_size = self.size;
        self.platter.split_off(&self.size.div_ceil(SECTOR));
        self.cache = self.platter.clone();
    }

    pub(super) fn forget_cached(&mut self, number: usize) {
        if !self.dirty.contains_key(&number) {
            match self.platter.get(&number) {
                Some(sector) => self.cache.insert(number, sector.clone()),
                None => self.cache.remove(&number),
            };
        }
    }
}
