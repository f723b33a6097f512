//! What all calls to one server share: the runtime, the order of calls, and the usage count.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use onceward_core::callback::contain;
use onceward_core::{EncryptionMark, Quota, Result, Scan, Span, Swap, TenantName};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::batch::Batcher;
use crate::call::Call;
use crate::encryption_mark;
use crate::order::Order;
use crate::retry::Tries;
use crate::runtime::Runtime;
use crate::server::{Server, Tried};
use crate::settings::Timeout;
use crate::unused_claims::UnusedClaims;
use crate::usage_count::UsageCount;

/// How long a claim waits for a new usage count before it goes by the old one.
const USAGE_COUNT_WAIT: Duration = Duration::from_millis(250);

/// Each call holds one, so the runtime lives until the last is over.
pub(crate) struct Client<S> {
    pub(crate) server: S,
    pub(crate) runtime: Runtime,
    pub(crate) lease: Span,
    pub(crate) timeout: Timeout,
    pub(crate) cap: Quota,
    pub(crate) order: Order,
    pub(crate) batcher: Batcher<Box<Call>>,
    pub(crate) unused_claims: UnusedClaims,
    pub(crate) claim_places: Option<Arc<Semaphore>>,
    /// None is taken until a quota or the stats need one.
    pub(crate) usage_count: Mutex<Option<UsageCount>>,
    usage_count_turn: tokio::sync::Mutex<()>,
    /// The encryption mark, as it was last read.
    pub(crate) encrypts: AtomicBool,
    pub(crate) closed: AtomicBool,
}

impl<S: Server> Client<S> {
    pub(crate) fn start(server: S, lease: Span, timeout: Timeout, cap: Quota) -> Result<Self> {
        Ok(Self {
            claim_places: server.concurrent_claims().map(|count| Semaphore::new(count).into()),
            batcher: Batcher::new(server.batches_in_flight()),
            unused_claims: UnusedClaims::default(),
            server,
            runtime: Runtime::start()?,
            lease,
            timeout,
            cap,
            order: Order::default(),
            usage_count: Mutex::default(),
            usage_count_turn: Default::default(),
            encrypts: false.into(),
            closed: false.into(),
        })
    }

    pub(crate) async fn retrying<T, F: Future<Output = Tried<T>>>(
        &self,
        once: impl Fn() -> F,
    ) -> Result<T> {
        Tries::starting_now(self.timeout).run(&self.server, once).await
    }

    pub(crate) async fn apply_mark(&self, wanted: EncryptionMark) -> Result<()> {
        let is_set = self.retrying(|| encryption_mark::apply(&self.server, wanted)).await?;
        self.encrypts.store(is_set, SeqCst);
        Ok(())
    }

    pub(crate) async fn sweep(&self) -> Result<u64> {
        let mut swept = 0;
        // A small batch is the last one: waiting for an empty one could go on for ever under load.
        loop {
            let batch = self.retrying(|| self.server.sweep_batch()).await?;
            swept += batch;
            if batch < Scan::PAGE_RECORDS as u64 {
                return Ok(swept);
            }
        }
    }

    pub(crate) async fn count(&self, tenant: Option<&TenantName>) -> Result<UsageCount> {
        let (mut usage_count, mut after) = (UsageCount::starting_now(), None);
        loop {
            let page = self.retrying(|| self.server.tally(tenant, after.as_ref())).await?;
            usage_count.add_page(&page);
            after = page.next;
            if after.is_none() {
                return Ok(usage_count);
            }
        }
    }

    /// Takes a new usage count, unless the one at hand is `good` once it is this call's turn.
    pub(crate) async fn refresh_usage_count(
        &self,
        good: impl Fn(&UsageCount) -> bool,
    ) -> Result<()> {
        let _turn = self.usage_count_turn.lock().await;
        if !self.usage_count.lock().as_ref().is_some_and(good) {
            let usage_count = self.count(None).await?;
            *self.usage_count.lock() = Some(usage_count);
        }
        Ok(())
    }

    /// Whether a new count must be taken. A stale count is good enough while another call takes one.
    pub(crate) fn is_usage_count_due(&self) -> bool {
        let stale = self.usage_count.lock().as_ref().map(UsageCount::is_stale);
        stale.is_none_or(|stale| stale && self.usage_count_turn.try_lock().is_ok())
    }

    pub(crate) fn needs_usage_count(&self, swap: &Swap) -> bool {
        let is_bound = !(swap.quota.is_unlimited() && self.cap.is_unlimited());
        swap.admits() && is_bound && self.is_usage_count_due()
    }

    pub(crate) async fn freshen_for_quota(self: &Arc<Self>) {
        let has_one = self.usage_count.lock().is_some();
        let this = self.clone();
        let refreshed = self.runtime.spawn(async move {
            if let Err(error) = this.refresh_usage_count(|usage_count| !usage_count.is_stale()).await {
                contain(|| tracing::error!(target: "onceward", %error, "cannot count the records: quotas are not enforced"));
                // The old count would only ever grow, and lock tenants out.
                *this.usage_count.lock() = Some(UsageCount::starting_now());
            }
            Ok(())
        });
        let patience = if has_one { USAGE_COUNT_WAIT } else { self.timeout.for_one_try() };
        if !matches!(tokio::time::timeout(patience, refreshed).await, Ok(Ok(()))) {
            // Until a count is in, this replica's own writes are all that is known.
            self.usage_count.lock().get_or_insert_with(UsageCount::starting_now);
        }
    }

    pub(crate) fn reserve(&self, swap: &Swap) -> Result<()> {
        if self.encrypts.load(SeqCst) && swap.starts_clear_text() {
            return Err(EncryptionMark::refusal());
        }
        let Some(usage_count) = &mut *self.usage_count.lock() else { return Ok(()) };
        if swap.admits() {
            usage_count.admit(swap, self.cap)?;
        }
        usage_count.apply(swap);
        Ok(())
    }

    pub(crate) fn unreserve(&self, swap: &Swap) {
        if let Some(usage_count) = &mut *self.usage_count.lock() {
            usage_count.take_back(swap);
        }
    }
}
