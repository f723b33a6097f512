//! What a checkpoint must write, boiled down from the shards' frozen logs.

use std::collections::{BTreeMap, HashSet};
use std::slice;
use std::sync::Arc;

use hashbrown::HashTable;
use onceward_core::{Blob, Standing, Timestamp};

use crate::archive::{BlockKey, Encoded, Packer};
use crate::log::{Change, Log, id_in};
use crate::pacing::Pacer;
use crate::prefetch;
use crate::shard::KeyHash;

/// Packing this many takes about as long as one fetch from memory.
const RECORDS_FETCHED_AHEAD: usize = 6;

/// An archived record whose key is still hot: an open claim, or a record that changed while its
/// checkpoint ran. The index does not know it, so the key's next checkpoint looks here.
pub(crate) struct Shadow {
    pub(crate) hash: KeyHash,
    pub(crate) encoded: Blob,
    pub(crate) standing: Standing,
    pub(crate) block: BlockKey,
}

/// A key's newest change up to the cut.
pub(crate) struct Newest<'a> {
    pub(crate) change: &'a Change,
    pub(crate) encoded: &'a [u8],
}

#[derive(Default)]
pub(crate) struct Plan<'a> {
    /// Shard by shard.
    pub(crate) newest: Vec<Newest<'a>>,
    /// Which of those have a live record, in order of expiry. The others are removals, and records
    /// that have expired already.
    pub(crate) kept: Vec<(Timestamp, usize)>,
    /// The ids of the archived records that all these replace, by block.
    pub(crate) superseded: BTreeMap<BlockKey, HashSet<&'a [u8]>>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(
        logs: &'a [Arc<Log>],
        shadows: &mut HashTable<Shadow>,
        now: Timestamp,
        pacer: &Pacer<'_>,
    ) -> Self {
        let (mut plan, mut seen) = (Self::default(), HashTable::<Newest<'a>>::new());
        for log in logs {
            log.changes().iter().for_each(|change| prefetch::first_line(log.bytes(&change.extent)));
            for change in log.changes().iter().rev() {
                let (hash, encoded) = (change.hash, log.bytes(&change.extent));
                let same_key =
                    |other_hash, other| other_hash == hash && id_in(other) == id_in(encoded);
                let shadow = shadows.find_entry(hash.for_table(), |old| {
                    old.hash == hash && id_in(&old.encoded) == id_in(encoded)
                });
                let shadowed_in = shadow.ok().map(|entry| entry.remove().0.block);
                for block in change.replaces.into_iter().chain(shadowed_in) {
                    plan.superseded.entry(block).or_default().insert(id_in(encoded));
                }
                let is_newer = |newer: &Newest<'a>| same_key(newer.change.hash, newer.encoded);
                seen.entry(hash.for_table(), is_newer, |newer| newer.change.hash.for_table())
                    .or_insert(Newest { change, encoded });
            }
            for newest in seen.drain() {
                match newest.change.standing.map(Packer::expiry) {
                    Some(expiry) if now < expiry => plan.kept.push((expiry, plan.newest.len())),
                    _ => {}
                }
                plan.newest.push(newest);
            }
            pacer.handled(log.changes().len());
        }
        plan.kept.sort_unstable();
        plan
    }

    /// The live records, in order of expiry.
    pub(crate) fn records(&self) -> impl Iterator<Item = Encoded<'a>> {
        self.kept.iter().enumerate().filter_map(|(position, &(_, index))| {
            if let Some(&(_, soon)) = self.kept.get(position + RECORDS_FETCHED_AHEAD) {
                let Newest { change, encoded } = self.newest[soon];
                prefetch::whole(slice::from_ref(change));
                prefetch::whole(slice::from_ref(&change.standing));
                prefetch::whole(encoded);
            }
            let Newest { change, encoded } = self.newest[index];
            Some(Encoded { bytes: encoded.into(), hash: change.hash, standing: change.standing? })
        })
    }
}
