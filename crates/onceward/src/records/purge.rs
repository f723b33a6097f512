use onceward_core::{Access, Caller, Expect, Swap, Swapped, Write};

use super::Status;
use crate::{Op, Tenant};

/// What [`Tenant::purge`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Purged {
    /// Records removed.
    pub records: u64,
    /// Table rows removed.
    pub rows: u64,
    /// Records left, because they were in progress or changed meanwhile. Purge again later.
    pub skipped: u64,
}

impl Tenant {
    /// Removes the tenant's records and table rows, in steps. Its keys are new again afterwards.
    ///
    /// Stop the tenant's traffic first. The bytes stay in free parts of the files until they are
    /// overwritten, or until the store is compacted.
    pub fn purge(&self) -> Op<Purged> {
        let tenant = self.clone();
        Op::new(|caller| async move {
            let (mut purged, mut after) = (Purged::default(), None);
            loop {
                let page = tenant.export(after).start(caller).await?;
                let (open, idle): (Vec<_>, Vec<_>) = page
                    .records
                    .into_iter()
                    .partition(|record| record.status() == Status::InProgress);
                purged.skipped += open.len() as u64;
                // All are submitted before any is awaited, so that they share syncs.
                let removals: Vec<_> = (idle.into_iter())
                    .map(|record| {
                        Swap::new(
                            Expect::Version(record.inner.version),
                            Write::Remove(record.inner.id.clone()),
                        )
                    })
                    .map(|swap| tenant.store.0.swap(swap, Caller::Async))
                    .collect();
                for removal in removals {
                    match removal.await? {
                        Swapped::Applied(_) => purged.records += 1,
                        Swapped::Refused(seen) => {
                            purged.skipped += u64::from(seen.record.is_some())
                        }
                    }
                }
                let Some(next) = page.next else { break };
                after = Some(next);
            }
            while tenant.store.tables().is_ok() {
                match tenant
                    .on_tables(Access::Write, |transaction| transaction.clear_some())
                    .start(caller)
                    .await?
                {
                    0 => break,
                    rows => purged.rows += rows,
                }
            }
            Ok(purged)
        })
    }
}
