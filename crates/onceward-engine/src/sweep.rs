//! Freeing expired records. Reads never depend on it: they check expiry themselves.

use onceward_core::{Caller, Expect, Record, Result, Stage, Swap, Timestamp, Usage, Write, rules};

use crate::archive::{Fault, Summary, Update};
use crate::catalog::BlockHandle;
use crate::engine::Core;
use crate::hot;
use crate::shard::KeyHash;
use crate::swap::RowWrites;
use crate::telemetry;

/// One commit frees this much, plus twice what it adds, so that it stays short but keeps pace.
const STEP_BYTES: u64 = 2 << 20;

/// Whether a checkpoint also frees expired blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sweep {
    Skip,
    OneStep,
}

impl Core {
    pub(crate) fn background_sweep(&self) -> Sweep {
        if self.config.background_sweep { Sweep::OneStep } else { Sweep::Skip }
    }

    pub(crate) fn has_expired_blocks(&self, now: Timestamp) -> bool {
        self.catalog.read().first_expired(now).is_some()
    }

    /// Frees everything that had expired when it was called.
    pub(crate) fn sweep_all(&self) -> Result<u64> {
        let (now, mut freed) = (self.now(), 0);
        self.checkpoint_if(|| self.journal.has_backlog(), &mut freed)?;
        self.end_lapsed_claims()?;
        while self.checkpoint_if(|| self.has_expired_blocks(now), &mut freed)? {}
        self.checkpoint_if(|| self.journal.has_backlog(), &mut freed)?;
        Ok(freed)
    }

    fn checkpoint_if(&self, needed: impl FnOnce() -> bool, freed: &mut u64) -> Result<bool> {
        self.journal.drain()?;
        let mut checkpointer = self.checkpointer.lock();
        let needed = needed();
        if needed {
            *freed += self.checkpoint(&mut checkpointer, Sweep::OneStep)?;
        }
        Ok(needed)
    }

    /// Deletes expired blocks from the head of the archive, and counts their records.
    pub(crate) fn sweep_blocks(
        &self,
        update: &mut Update<'_>,
        sweep: Sweep,
        added_bytes: u64,
        now: Timestamp,
    ) -> Result<u64, Fault> {
        let (mut freed, mut budget_bytes) = (0, STEP_BYTES + 2 * added_bytes);
        while sweep == Sweep::OneStep && budget_bytes > 0 {
            let Some((key, handle)) = self.catalog.read().first_expired(now) else { break };
            match update.take_block(key)? {
                Ok(records) => {
                    let bytes = records.iter().map(|record| record.usage().bytes + 100).sum();
                    budget_bytes = budget_bytes.saturating_sub(bytes);
                    freed += self.forget_records(handle, &records);
                }
                // Damage to what has expired harms nobody, and must not stop the store.
                Err(summary) => freed += self.forget_unreadable(handle, summary),
            }
            self.catalog.write().remove(key);
        }
        Ok(freed)
    }

    fn forget_records(&self, block: BlockHandle, records: &[Record]) -> u64 {
        let mut records: Vec<_> =
            records.iter().map(|record| (self.shards.hash(record.id.as_bytes()), record)).collect();
        records.sort_unstable_by_key(|(hash, _)| hash.index_order());
        let mut freed = 0;
        // Keys that collide go in one step, or a lookup could reach one through the other's entry.
        for colliding in records.chunk_by(|a, b| self.shards.collide(a.0, b.0)) {
            let mut shard = self.shards.lock(colliding[0].0);
            for &(hash, record) in colliding {
                // A hot successor has already taken it out of the index and the ledger.
                if shard.hot.get(hash, &record.id).is_none() {
                    shard.unindex(hash, block);
                    self.ledger.lock().replace(
                        record.id.tenant_prefix(),
                        record.usage(),
                        Usage::default(),
                    );
                    freed += 1;
                }
            }
        }
        freed
    }

    fn forget_unreadable(&self, block: BlockHandle, summary: Summary) -> u64 {
        telemetry::swept_damage(summary.hashes.len());
        for hash in summary.hashes.iter().copied().map(KeyHash::from_bytes) {
            self.shards.lock(hash).unindex(hash, block);
        }
        for (tenant, usage) in summary.tenants {
            self.ledger.lock().replace(&tenant, usage, Usage::default());
        }
        summary.hashes.len() as u64
    }

    /// Rewrites archived claims whose lease is over as abandoned, so that they can expire.
    pub(crate) fn end_lapsed_claims(&self) -> Result<()> {
        let now = self.now();
        let lapsed: Vec<_> = (self.checkpointer.lock().shadows.iter())
            .filter(|shadow| shadow.standing.stage == Stage::Open && !shadow.standing.is_held(now))
            .filter_map(|shadow| {
                let write = Write::Restore(rules::lapse(&hot::decode(&shadow.encoded), now)?);
                Some((shadow.hash, Swap::new(Expect::Version(shadow.standing.version), write)))
            })
            .collect();
        for (hash, swap) in lapsed {
            self.swap_waiting(hash, swap, &RowWrites::default())?;
            self.journal.submit(Caller::Async);
        }
        Ok(())
    }
}
