use std::sync::Arc;
use std::time::Instant;

use onceward_core::callback::with_contained_waker;
use onceward_core::{Access, Expect, Swap, Swapped, TenantName, Write};
use onceward_engine::Threads;

use crate::base::executor::delay;
use crate::base::op::Op;
use crate::codec::record::{Record, Status};
use crate::state::store::StoreState;

const RECORDS_AT_ONCE: usize = 128;

/// Keeps a purge to half of the time, so that other tenants' claims do not queue behind it. It
/// holds when the last removals began.
struct Pace(Option<Instant>);

impl Pace {
    async fn pause(&mut self, store: &StoreState) {
        // A store in memory has no disk to share, and its calls must not depend on real time.
        let is_in_memory =
            store.engine().is_ok_and(|engine| engine.config().threads != Threads::Own);
        if let Some(began) = self.0.filter(|_| !is_in_memory) {
            with_contained_waker(delay(began.elapsed())).await;
        }
        self.0 = Some(Instant::now());
    }
}

/// What [`Tenant::purge`](crate::Tenant::purge) did.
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

impl StoreState {
    pub(crate) fn purge(self: &Arc<Self>, tenant: &TenantName) -> Op<Purged> {
        let (store, tenant) = (self.clone(), tenant.clone());
        Op::new(|caller| async move {
            let (mut purged, mut after, mut pace) = (Purged::default(), None, Pace(None));
            loop {
                let page = store.page(Some(tenant.clone()), None, after).start(caller).await?;
                let mut idle = page.records;
                idle.retain(|record| record.status() != Status::InProgress);
                for records in idle.chunks(RECORDS_AT_ONCE) {
                    pace.pause(&store).await;
                    let remove = |record: &Record| {
                        let removal = Write::Remove(record.inner.id.clone());
                        Swap::new(Expect::Version(record.inner.version), removal)
                    };
                    for swapped in
                        store.swap_all(records.iter().map(remove).collect(), caller).await?
                    {
                        purged.records += u64::from(matches!(swapped, Swapped::Applied(_)));
                    }
                }
                let Some(next) = page.next else { break };
                after = Some(next);
            }
            // A listing can miss a record that changes meanwhile, so what is left is counted afresh.
            let mut left = Some(None);
            while let Some(after) = left {
                let page = store.page(Some(tenant.clone()), None, after).start(caller).await?;
                purged.skipped += page.records.len() as u64;
                left = page.next.map(Some);
            }
            while store.tables().is_ok() {
                pace.pause(&store).await;
                match store
                    .on_tables(&tenant, Access::Write, |transaction| transaction.clear_some())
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
