use std::time::Instant;

use onceward_core::callback::with_contained_waker;
use onceward_core::{Access, Caller, Expect, Swap, Swapped, Write};

use super::{Record, Status};
use crate::shutdown::delay;
use crate::{Op, Tenant};

const STEP_RECORDS: usize = 128;

/// Keeps a purge to half of the time, so that other tenants' claims do not queue behind it. It
/// holds when the last step began.
struct Pace(Option<Instant>);

impl Pace {
    async fn pause(&mut self) {
        if let Some(began) = self.0 {
            with_contained_waker(delay(began.elapsed())).await;
        }
        self.0 = Some(Instant::now());
    }
}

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
    /// Removes the tenant's records and table rows, in paced steps. Its keys are new again afterwards.
    ///
    /// Stop the tenant's traffic first. The bytes stay in the files until their neighbours have
    /// expired, or until the store is compacted.
    pub fn purge(&self) -> Op<Purged> {
        let tenant = self.clone();
        Op::new(|caller| async move {
            let (mut purged, mut after, mut pace) = (Purged::default(), None, Pace(None));
            loop {
                let page =
                    tenant.store.page(Some(tenant.name.clone()), None, after).start(caller).await?;
                let mut idle = page.records;
                idle.retain(|record| record.status() != Status::InProgress);
                for step in idle.chunks(STEP_RECORDS) {
                    pace.pause().await;
                    // All are submitted before any is awaited, so that they share a sync.
                    let remove = |record: &Record| {
                        let removal = Write::Remove(record.inner.id.clone());
                        tenant.store.0.swap(
                            Swap::new(Expect::Version(record.inner.version), removal),
                            Caller::Async,
                        )
                    };
                    for removal in step.iter().map(remove).collect::<Vec<_>>() {
                        purged.records += u64::from(matches!(removal.await?, Swapped::Applied(_)));
                    }
                }
                let Some(next) = page.next else { break };
                after = Some(next);
            }
            // A listing can miss a record that changes meanwhile, so what is left is counted afresh.
            let mut left = Some(None);
            while let Some(after) = left {
                let page =
                    tenant.store.page(Some(tenant.name.clone()), None, after).start(caller).await?;
                purged.skipped += page.records.len() as u64;
                left = page.next.map(Some);
            }
            while tenant.store.tables().is_ok() {
                pace.pause().await;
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
