//! Checking every checksum and cross-reference of one snapshot.

use std::ops::{Bound, ControlFlow};

use onceward_core::{Record, Reply, Result};

use super::Progress;
use crate::archive::{Packer, Snapshot, Summary};
use crate::engine::{Core, Engine};
use crate::fault::damaged;
use crate::shard::KeyHash;
use crate::workers::Lane;

/// What a walk over the archive found intact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verified {
    /// Records, including expired ones that were not swept yet.
    pub records: u64,
    /// Rows of the callers' tables.
    pub rows: u64,
}

/// A verified part of the archive.
pub(crate) enum Part<'a> {
    Block(&'a [(Record, KeyHash)]),
    Row(&'a [u8], &'a [u8]),
}

impl Engine {
    /// Whether the callers' tables held any row at the last checkpoint.
    pub fn has_rows(&self) -> Result<bool> {
        Ok(self.0.archive.snapshot()?.meta()?.rows_digest != 0)
    }

    /// Checks all that was acknowledged before the call, while claims go on.
    pub fn verify(&self, progress: Progress) -> Reply<Verified> {
        self.offload(Lane::Inspection, move |core| {
            core.checkpoint_all()?;
            core.journal.check_header()?;
            core.walk(&core.archive.snapshot()?, &progress, |_| Ok(()))
        })
    }
}

impl Core {
    /// Verifies the snapshot, and shows each part to `visit`.
    pub(crate) fn walk(
        &self,
        snapshot: &Snapshot<'_>,
        progress: &Progress,
        mut visit: impl FnMut(Part<'_>) -> Result<()>,
    ) -> Result<Verified> {
        let require = |holds: bool, what: &str| {
            if holds { Ok(()) } else { Err(damaged(self.archive.path(), what)) }
        };
        let (meta, mut verified, mut chunks) = (snapshot.meta()?, Verified::default(), 0);
        let directory_digest = snapshot.directory(None, |key, listed| {
            let block = snapshot.listed_block(key)?;
            let (mut found, mut records) = (Summary::default(), Vec::new());
            for record in block.records()? {
                let hash = self.shards.hash(record.id.as_bytes());
                require(
                    Packer::expiry(record.standing()) <= key.expires_at,
                    "a record would be swept before it expires",
                )?;
                found.add(record.id.tenant_prefix(), record.standing(), hash);
                records.push((record, hash));
            }
            require(found == listed, "a block differs from its directory row")?;
            for (record, hash) in &records {
                let places = self.places(&self.shards.lock(*hash), *hash);
                for (_, other) in places.into_iter().filter(|&(_, other)| other != key) {
                    let twin =
                        snapshot.block(other)?.map_or(Ok(None), |block| block.find(&record.id))?;
                    require(twin.is_none(), "a key is stored twice")?;
                }
            }
            visit(Part::Block(&records))?;
            chunks += block.chunk_count();
            verified.records += records.len() as u64;
            progress(verified.records, meta.records);
            Ok(ControlFlow::Continue(()))
        })?;
        require(directory_digest == meta.directory_digest, "its directory is incomplete")?;
        require(verified.records == meta.records, "its count of records is wrong")?;
        require(
            chunks == snapshot.chunk_count()?,
            "it holds blocks that its directory does not list",
        )?;
        let rows_digest = snapshot.rows((Bound::Unbounded, Bound::Unbounded), |key, value| {
            verified.rows += 1;
            visit(Part::Row(key, value)).map(ControlFlow::Continue)
        })?;
        require(rows_digest == meta.rows_digest, "rows of the callers' tables are missing")?;
        Ok(verified)
    }
}
