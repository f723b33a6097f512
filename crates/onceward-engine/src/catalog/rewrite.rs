//! Copying the catalog into a new file, step by step, while commits go on.
//!
//! redb reuses its free pages, but gives them back to the disk only in a compaction that shuts
//! out every reader and writer.

use std::ops::{Bound, ControlFlow};
use std::sync::Arc;

use onceward_core::{Blob, Result};

use super::{CATALOG, Catalog, NEW_CATALOG, Storage, Table, row_bytes};
use crate::base::config::{Config, Opening};
use crate::base::fault::ensure;
use crate::format::meta::Meta;
use crate::fs::{NamedFile, Presence, Reserve};

pub(crate) struct Rewrite {
    new: Catalog,
    /// The totals of the new file.
    meta: Meta,
    /// The first row that is not copied yet, unless all are.
    next: Option<(Table, Blob)>,
}

/// Rows for the new file. `None` removes one.
pub(crate) struct Step {
    rows: Vec<(Table, Blob, Option<Vec<u8>>)>,
    /// How many of them the new file may have already.
    pub(crate) changed_rows: u64,
    pub(crate) bytes: u64,
}

impl Rewrite {
    pub(crate) fn begin(
        old: &Catalog,
        meta: &Meta,
        (presence, reserve): (&Presence, Arc<Reserve>),
        config: &Config,
    ) -> Result<Self> {
        let file = reserve.cover(|| NamedFile::open(&*presence.directory, NEW_CATALOG))?;
        let config = Config { opening: Opening::Existing, ..config.clone() };
        let new = Storage::create(file.shown_as(old.path()), old.storage().store)
            .inspect(|storage| storage.set_reserve(reserve))
            .and_then(|storage| Catalog::open(storage, &config))
            .inspect_err(|_| Self::cancel(old, presence))?;
        *old.changed.lock() = Some(Default::default());
        let meta = Meta { records: 0, digests: [0; 4], table_bytes: [0; 4], ..*meta };
        Ok(Self { new, meta, next: Some((Table::ALL[0], [].as_slice().into())) })
    }

    /// Reads the copied rows that have changed since, and about `step_bytes` of further ones. The
    /// step must be [written](Self::write) before the next commit.
    pub(crate) fn read(&mut self, old: &Catalog, step_bytes: u64) -> Result<Step> {
        let (snapshot, changed) = (old.snapshot()?, old.changed.lock().replace(Default::default()));
        let (mut rows, mut bytes) = (Vec::new(), 0);
        let is_copied = |row: &(Table, Blob)| self.next.as_ref().is_none_or(|next| row < next);
        for (table, key) in changed.into_iter().flatten().take_while(is_copied) {
            let value = snapshot.get(table, &key)?;
            bytes += row_bytes(&key, value.as_deref().unwrap_or_default());
            rows.push((table, key, value));
        }
        let (changed_rows, bytes_max) = (rows.len() as u64, bytes + step_bytes);
        while let Some((table, first)) = self.next.take_if(|_| bytes < bytes_max) {
            self.next = Table::ALL.get(table as usize + 1).map(|&it| (it, [].as_slice().into()));
            snapshot.range(table, (Bound::Included(&first), Bound::Unbounded), |key, value| {
                if bytes >= bytes_max {
                    self.next = Some((table, key.into()));
                    return Ok(ControlFlow::Break(()));
                }
                bytes += row_bytes(key, value);
                rows.push((table, key.into(), Some(value.into())));
                Ok(ControlFlow::Continue(()))
            })?;
        }
        Ok(Step { rows, changed_rows, bytes })
    }

    /// Commits a step to the new file, with the number and the cut of the old one's last commit.
    pub(crate) fn write(&mut self, step: Step, old_meta: &Meta) -> Result<()> {
        let Meta { records, digests, table_bytes, .. } = self.meta;
        self.meta =
            Meta { commit: old_meta.commit - 1, records, digests, table_bytes, ..*old_meta };
        self.new.commit(&mut self.meta, |update| {
            let mut rows = step.rows.iter();
            rows.try_for_each(|(table, key, value)| update.set(*table, key, value.as_deref()))
        })?;
        let is_equal =
            (self.meta.digests, self.meta.records) == (old_meta.digests, old_meta.records);
        ensure(is_equal || !self.is_whole(), "a rewritten catalog has the old one's rows")
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.next.is_none()
    }

    pub(crate) fn written_bytes(&self) -> u64 {
        self.meta.table_bytes.iter().sum()
    }

    /// Switches over. Both files hold the same commit, so after a crash either will do.
    pub(crate) fn finish(self, old: &Catalog, presence: &Presence) -> Result<()> {
        presence.replace(CATALOG, NEW_CATALOG)?;
        *old.changed.lock() = None;
        let replaced = std::mem::replace(&mut *old.file.write(), self.new.file.into_inner());
        drop(replaced);
        Ok(())
    }

    /// Removes the new file. What stays, the next opening removes.
    pub(crate) fn cancel(old: &Catalog, presence: &Presence) {
        *old.changed.lock() = None;
        let _ = presence.directory.remove(NEW_CATALOG);
    }
}
