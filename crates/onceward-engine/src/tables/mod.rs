//! The callers' own tables. Their writes travel in the same journal entry as the result, so the
//! journal stays the only commit point.

mod key;
mod transaction;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use key::TableRow;
pub(crate) use key::{tenant_prefix, usage};
use onceward_core::{Blob, Result, Ticket};
pub use transaction::TransactionLimits;
pub(crate) use transaction::{OpenTransaction, RowWrites};
use turns::Turns;

use crate::base::sync::RwLock;
use crate::catalog::Catalog;
use crate::format::entry::RowWrite;
use crate::journal::{Appended, Cost};

/// Passing over this many removed rows takes about as long as the checkpoint that drops them.
const PASSED_ROWS_MAX: u64 = 32 << 10;

pub(crate) struct Tables {
    catalog: Arc<Catalog>,
    /// Writes that are in the journal but not yet in the catalog. `None` is a removal.
    recent: RwLock<BTreeMap<Blob, (Option<Blob>, Ticket)>>,
    /// How often reads of ranges have passed over a recent removal.
    passed_rows: AtomicU64,
    pub(crate) turns: Turns,
}

pub(crate) fn cost_of(rows: &[RowWrite]) -> Cost {
    Cost::of_rows(rows.len() as u64, rows.iter().map(|row| row.bytes_bound() as u64).sum())
}

impl Tables {
    pub(crate) fn new(catalog: Arc<Catalog>) -> Self {
        let (recent, passed_rows, turns) = Default::default();
        Self { catalog, recent, passed_rows, turns }
    }

    /// Whether the caller is to run a checkpoint. Without it, a table that is emptied from its
    /// front would have each read pass over all that was removed before.
    pub(crate) fn needs_checkpoint(&self) -> bool {
        let is_due = |passed| (passed >= PASSED_ROWS_MAX).then_some(0);
        self.passed_rows.fetch_update(Relaxed, Relaxed, is_due).is_ok()
    }

    /// Runs `append`, which puts `rows` in the journal, and shows them to readers in the same step.
    #[inline]
    pub(crate) fn publish<E>(
        &self,
        rows: &[RowWrite],
        append: impl FnOnce() -> Result<Appended, E>,
    ) -> Result<Appended, E> {
        let recent = (!rows.is_empty()).then(|| self.recent.write());
        let appended @ Appended { ticket, .. } = append()?;
        if let Some(mut recent) = recent {
            recent.extend(rows.iter().map(|row| (row.key.clone(), (row.value.clone(), ticket))));
        }
        Ok(appended)
    }

    /// Drops the recent writes that a checkpoint has committed to the catalog.
    pub(crate) fn forget_through(&self, checkpointed: Ticket) {
        self.recent.write().retain(|_, (_, ticket)| *ticket > checkpointed);
        self.passed_rows.store(0, Relaxed);
    }
}
