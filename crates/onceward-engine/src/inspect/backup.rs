//! Writing a new store from a stream of records and rows.

use onceward_core::{Record, Reply, Result};

use super::verify::Part;
use super::{Progress, Verified};
use crate::archive::{Archive, Encoded, Meta, Packer};
use crate::config::Config;
use crate::engine::Engine;
use crate::fs::Directory;
use crate::layout;
use crate::shard::KeyHash;
use crate::workers::Lane;

/// How much is held in memory between commits.
const BATCH_BYTES: u64 = 8 << 20;

impl Engine {
    /// Copies all that was acknowledged before the call into a new, tightly packed store, while
    /// claims go on. It is verified on the way, and is a store only once it is complete.
    pub fn backup(&self, destination: impl Directory, progress: Progress) -> Reply<Verified> {
        self.offload(Lane::Inspection, move |core| {
            let _lock = layout::lock_empty(&destination)?;
            core.checkpoint_all()?;
            let snapshot = core.archive.snapshot()?;
            let source = snapshot.meta()?;
            let config = Config {
                journal_bytes: source.ring.capacity,
                seed: None,
                opening: crate::Opening::Existing,
                ..core.config.clone()
            };
            let mut verified = Verified::default();
            layout::create(&destination, &config, source.hash_seed, |archive, meta| {
                meta.time = source.time;
                let mut filler = Filler::new(archive, meta);
                verified = core.walk(&snapshot, &progress, |part| match part {
                    Part::Block(records) => records
                        .iter()
                        .try_for_each(|(record, hash)| filler.add(record.clone(), *hash)),
                    Part::Row(key, value) => filler.add_row(key, value),
                })?;
                filler.commit()
            })?;
            Ok(verified)
        })
    }
}

/// Fills a new archive in batches.
pub(super) struct Filler<'a> {
    archive: &'a Archive,
    meta: &'a mut Meta,
    records: Vec<(Record, KeyHash)>,
    rows: Vec<(Vec<u8>, Vec<u8>)>,
    bytes: u64,
}

impl<'a> Filler<'a> {
    pub(super) fn new(archive: &'a Archive, meta: &'a mut Meta) -> Self {
        Self { archive, meta, records: Vec::new(), rows: Vec::new(), bytes: 0 }
    }

    pub(super) fn add(&mut self, record: Record, hash: KeyHash) -> Result<()> {
        let bytes = record.usage().bytes;
        self.records.push((record, hash));
        self.grow(bytes)
    }

    pub(super) fn add_row(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.rows.push((key.to_vec(), value.to_vec()));
        self.grow((key.len() + value.len()) as u64)
    }

    fn grow(&mut self, bytes: u64) -> Result<()> {
        self.bytes += bytes + 256;
        if self.bytes < BATCH_BYTES { Ok(()) } else { self.commit() }
    }

    pub(super) fn commit(&mut self) -> Result<()> {
        let now = self.meta.time;
        self.bytes = 0;
        self.archive.commit(self.meta, |update| {
            self.rows.drain(..).try_for_each(|(key, value)| update.set_row(&key, Some(&value)))?;
            self.records.sort_by_key(|(record, _)| Packer::expiry(record.standing()));
            update.add_blocks(
                self.records.iter().map(|(record, hash)| Encoded::new(record, *hash)),
                now,
            )?;
            self.records.clear();
            Ok(())
        })
    }
}
