//! The callers' own tables. Their writes travel in the same journal entry as the result, so the
//! journal stays the only commit point.

mod key;
mod transaction;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use key::TableRow;
pub(crate) use key::{tenant_prefix, usage};
use onceward_core::{Blob, Result, Ticket};
pub(crate) use transaction::{OpenTransaction, RowWrites};

use crate::base::sync::RwLock;
use crate::catalog::Catalog;
use crate::format::entry::RowWrite;
use crate::journal::Appended;

pub(crate) struct Tables {
    catalog: Arc<Catalog>,
    /// Writes that are in the journal but not yet in the catalog. `None` is a removal.
    recent: RwLock<BTreeMap<Blob, (Option<Blob>, Ticket)>>,
    transaction_bytes_max: usize,
}

impl Tables {
    pub(crate) fn new(catalog: Arc<Catalog>, transaction_bytes_max: usize) -> Self {
        Self { catalog, recent: RwLock::default(), transaction_bytes_max }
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
    }
}
