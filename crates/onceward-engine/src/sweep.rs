//! Freeing expired records. Reads never depend on it: they check expiry themselves.

use onceward_core::{Caller, Expect, Result, Swap, Timestamp, Usage, Write, rules};

use crate::archive::{Fault, Update};
use crate::engine::Core;
use crate::journal::Backlog;
use crate::swap::RowWrites;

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
        backlog: &Backlog,
        now: Timestamp,
    ) -> Result<u64, Fault> {
        let (mut freed, mut budget_bytes) = (0, STEP_BYTES + 2 * backlog.bytes);
        while sweep == Sweep::OneStep && budget_bytes > 0 {
            let Some((key, handle)) = self.catalog.read().first_expired(now) else { break };
            for record in update.take_block(key)? {
                budget_bytes = budget_bytes.saturating_sub(record.usage().bytes + 100);
                let hash = self.shards.hash(record.id.as_bytes());
                let mut shard = self.shards.lock(hash);
                // A hot successor has already taken it out of the index and the ledger.
                if shard.hot(hash, &record.id).is_none() {
                    shard.unindex(hash, handle);
                    self.ledger.lock().replace(
                        record.id.tenant_prefix(),
                        record.usage(),
                        Usage::default(),
                    );
                    freed += 1;
                }
            }
            self.catalog.write().remove(key);
        }
        Ok(freed)
    }

    /// Rewrites archived claims whose lease is over as abandoned, so that they can expire.
    pub(crate) fn end_lapsed_claims(&self) -> Result<()> {
        let now = self.now();
        let lapsed: Vec<_> = (self.checkpointer.lock().shadowed.iter())
            .filter_map(|(change, _)| {
                let record = change.entry.record().filter(|record| !record.is_held(now))?;
                let write = Write::Restore(rules::lapse(record, now)?);
                Some((change.hash, Swap::new(Expect::Version(record.version), write)))
            })
            .collect();
        for (hash, swap) in lapsed {
            self.swap_waiting(hash, &swap, &RowWrites::default())?;
            self.journal.submit(Caller::Async);
        }
        Ok(())
    }
}
