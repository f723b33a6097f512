//! Approximate quotas: the last count of the server's records, plus this replica's writes since.
//!
//! Exact counters would put all of a tenant's claims on one row, or in one slot of a cluster.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use onceward_core::{Expect, Quota, RecordId, Result, Swap, TenantName, Timestamp, Usage, Write};

use crate::encryption_mark::is_mark;
use crate::server::Tally;

/// A replica counts at most this often.
const PERIOD_MIN: Duration = Duration::from_secs(1);
/// And for at most a tenth of its time.
const REST_PER_COUNT: u32 = 9;

#[derive(Debug)]
pub(crate) struct UsageCount {
    /// By tenant prefix.
    tenants: HashMap<Box<[u8]>, Usage>,
    pub(crate) total: Usage,
    pub(crate) oldest_open_claim: Option<Duration>,
    began: Instant,
    ended: Instant,
}

impl UsageCount {
    pub(crate) fn starting_now() -> Self {
        let (now, total) = (Instant::now(), Usage::default());
        Self { tenants: HashMap::new(), total, oldest_open_claim: None, began: now, ended: now }
    }

    pub(crate) fn add_page(&mut self, page: &Tally) {
        for record in page.records.iter().filter(|record| !is_mark(&record.id)) {
            self.adjust(&record.id, record.usage(), Usage::default());
            let age = record.held_since.map(|since: Timestamp| page.now.since(since).into());
            self.oldest_open_claim = self.oldest_open_claim.max(age);
        }
        self.ended = Instant::now();
    }

    pub(crate) fn by_tenant(self) -> Vec<(String, Usage)> {
        self.tenants
            .into_iter()
            .map(|(prefix, usage)| (TenantName::name_in(&prefix).into(), usage))
            .collect()
    }

    /// Whether it took long enough to be worth keeping for a while.
    pub(crate) fn was_slow(&self) -> bool {
        (self.ended - self.began) * REST_PER_COUNT > PERIOD_MIN
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.ended.elapsed() > PERIOD_MIN.max((self.ended - self.began) * REST_PER_COUNT)
    }

    pub(crate) fn admit(&self, swap: &Swap, cap: Quota) -> Result<()> {
        let id = swap.write.id();
        let used = self.tenants.get(id.tenant_prefix()).copied().unwrap_or_default();
        swap.binding(swap.quota).admit(used, || format!("tenant {:?}", id.tenant()))?;
        swap.binding(cap).admit(self.total, || "the store".into())
    }

    /// Counts a swap before it is sent, so that concurrent claims cannot all take the last place.
    pub(crate) fn apply(&mut self, swap: &Swap) {
        let (added, removed) = effect(swap);
        self.adjust(swap.write.id(), added, removed);
    }

    pub(crate) fn take_back(&mut self, swap: &Swap) {
        let (added, removed) = effect(swap);
        self.adjust(swap.write.id(), removed, added);
    }

    fn adjust(&mut self, id: &RecordId, added: Usage, removed: Usage) {
        for usage in [self.tenants.entry(id.tenant_prefix().into()).or_default(), &mut self.total] {
            *usage += added;
            *usage -= removed;
        }
    }
}

/// What a swap adds and removes, as far as is known without the record that it replaces.
fn effect(swap: &Swap) -> (Usage, Usage) {
    let added = match &swap.write {
        Write::Put(record) | Write::Restore(record) => record.usage(),
        Write::Remove(_) => Usage::default(),
    };
    let bare_key = Usage { keys: 1, bytes: swap.write.id().key().len() as u64, ..Usage::default() };
    let removed = match swap.expect {
        Expect::Vacant => Usage::default(),
        Expect::Version(_) => bare_key,
        Expect::Held(_) => Usage { open_claims: 1, ..bare_key },
    };
    (added, removed)
}
