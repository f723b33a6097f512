use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use futures_timer::Delay;
use futures_util::{StreamExt, stream};
use onceward::{Op, Store, internal};
use onceward_core::callback::{contain, with_contained_waker};
use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, EncryptionMark, Error, ErrorKind, Page, Quota,
    Record, RecordId, Reply, Result, Scan, Seen, Span, Submitted, Swap, TenantName, Timestamp,
    Usage, ready,
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::batch::Batcher;
use crate::order::Order;
use crate::retry::Tries;
use crate::runtime::Runtime;
use crate::unused_claims::{TAKE_BACK_INTERVAL, UnusedClaims};
use crate::usage_count::UsageCount;
use crate::write::Call;
use crate::{Server, Settings, Timeout, Tried, doubts, encryption_mark};

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const MARK_INTERVAL: Duration = Duration::from_secs(10);
const KEEP_DOUBTS_DELAY: Duration = Duration::from_secs(10);
/// Well below the week for which earlier releases keep a key in doubt.
const KEEP_DOUBTS_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// Keeps that listing to a tenth of the time.
const KEEP_DOUBTS_REST_PER_PAGE: u32 = 9;
/// How long a claim waits for a new usage count before it goes by the old one.
const USAGE_COUNT_WAIT: Duration = Duration::from_millis(250);
const RENEWAL_BATCH_COUNT: u64 = 128;
/// A renewal carries the claim's recovery point, which may be large.
const RENEWAL_BATCH_BYTES: u64 = 1 << 20;
const RENEWAL_BATCHES_IN_FLIGHT: usize = 2;

/// A [`Backend`] on a server.
pub struct Remote<S>(Arc<Shared<S>>);

/// Each call holds one, so the runtime lives until the last is over.
pub(crate) struct Shared<S> {
    pub(crate) server: S,
    pub(crate) runtime: Runtime,
    lease: Span,
    pub(crate) timeout: Timeout,
    cap: Quota,
    pub(crate) order: Order,
    pub(crate) batcher: Batcher<Box<Call>>,
    pub(crate) unused_claims: UnusedClaims,
    pub(crate) claim_places: Option<Arc<Semaphore>>,
    /// None is taken until a quota or the stats need one.
    usage_count: Mutex<Option<UsageCount>>,
    usage_count_turn: tokio::sync::Mutex<()>,
    /// The encryption mark, as it was last read.
    encrypts: AtomicBool,
    closed: AtomicBool,
}

/// Opens a store on the server that `make` describes.
pub fn connect<S: Server>(
    settings: Settings,
    make: impl FnOnce(Timeout) -> Result<S> + Send + 'static,
) -> Op<Store> {
    internal::op(async move {
        let ((lease, timeout), own) =
            (settings.checked()?, internal::backend_settings(&settings.store)?);
        let server = make(timeout)?;
        let remote = Remote(Arc::new(Shared {
            claim_places: server.concurrent_claims().map(|count| Semaphore::new(count).into()),
            batcher: Batcher::new(server.batches_in_flight()),
            unused_claims: UnusedClaims::default(),
            server,
            runtime: Runtime::start()?,
            lease,
            timeout,
            cap: own.cap,
            order: Order::default(),
            usage_count: Mutex::default(),
            usage_count_turn: Default::default(),
            encrypts: false.into(),
            closed: false.into(),
        }));
        let condition = remote.call(move |shared| async move {
            shared.retrying(|| shared.server.prepare()).await?;
            shared.retrying(|| shared.server.check()).await
        });
        if !condition.await?.synced {
            contain(
                || tracing::warn!(target: "onceward", "{} is not known to sync before it answers: a crash of the server can lose keys", S::NAME),
            );
        }
        remote.call(|shared| async move { shared.apply_mark(own.encryption_mark).await }).await?;
        if own.encryption_mark != EncryptionMark::Set {
            remote.0.runtime.detach(read_mark_regularly(Arc::downgrade(&remote.0)));
        }
        if own.background_sweep {
            drop(remote.0.runtime.spawn(sweep_regularly(Arc::downgrade(&remote.0))));
        }
        if own.keeps_doubts {
            remote.0.runtime.detach(keep_doubts_regularly(Arc::downgrade(&remote.0)));
        }
        remote.0.runtime.detach(take_back_regularly(Arc::downgrade(&remote.0)));
        internal::store_on(&settings.store, Arc::new(remote))
    })
}

async fn sweep_regularly<S: Server>(shared: Weak<Shared<S>>) -> Result<()> {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(shared) = shared.upgrade().filter(|shared| !shared.closed.load(SeqCst)) else {
            return Ok(());
        };
        if let Err(error) = shared.sweep().await {
            contain(|| tracing::warn!(target: "onceward", %error, "a sweep failed"));
        }
    }
}

/// Another replica may start or stop encrypting at any time.
async fn read_mark_regularly<S: Server>(shared: Weak<Shared<S>>) {
    loop {
        tokio::time::sleep(MARK_INTERVAL).await;
        let Some(shared) = shared.upgrade().filter(|shared| !shared.closed.load(SeqCst)) else {
            return;
        };
        let _tried_again = shared.apply_mark(EncryptionMark::Leave).await;
    }
}

/// It comes round again because replicas of an earlier release may go on writing during a deploy.
async fn keep_doubts_regularly<S: Server>(shared: Weak<Shared<S>>) {
    let (mut next, mut pause) = (None, KEEP_DOUBTS_DELAY);
    loop {
        tokio::time::sleep(pause).await;
        let Some(shared) = shared.upgrade().filter(|shared| !shared.closed.load(SeqCst)) else {
            return;
        };
        let scan = next.take().unwrap_or(Scan { unfinished_only: true, ..Scan::default() });
        let began = Instant::now();
        pause = match doubts::keep_page(&shared.server, shared.timeout, scan).await {
            Ok(None) => KEEP_DOUBTS_INTERVAL,
            Ok(more) => {
                next = more;
                began.elapsed() * KEEP_DOUBTS_REST_PER_PAGE
            }
            Err(error) => {
                contain(
                    || tracing::warn!(target: "onceward", %error, "cannot look for keys in doubt that would expire"),
                );
                KEEP_DOUBTS_INTERVAL / 24
            }
        };
    }
}

async fn take_back_regularly<S: Server>(shared: Weak<Shared<S>>) {
    loop {
        tokio::time::sleep(TAKE_BACK_INTERVAL).await;
        let Some(shared) = shared.upgrade().filter(|shared| !shared.closed.load(SeqCst)) else {
            return;
        };
        let _tried_again = shared.unused_claims.take_back_all(&shared.server, shared.timeout).await;
    }
}

fn closed<T: Send + 'static>() -> Reply<T> {
    ready(Err(Error::new(ErrorKind::Closed, "the store is closed")))
}

impl<S: Server> Remote<S> {
    /// The driver.
    pub fn server(&self) -> &S {
        &self.0.server
    }

    /// The time allowed for a call.
    pub fn timeout(&self) -> Timeout {
        self.0.timeout
    }

    fn call<T: Send + 'static, F>(&self, work: impl FnOnce(Arc<Shared<S>>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if self.0.closed.load(SeqCst) {
            return closed();
        }
        Box::pin(with_contained_waker(self.0.runtime.spawn(work(self.0.clone()))))
    }
}

impl<S: Server> Shared<S> {
    async fn retrying<T, F: Future<Output = Tried<T>>>(&self, once: impl Fn() -> F) -> Result<T> {
        Tries::starting_now(self.timeout).run(&self.server, once).await
    }

    async fn apply_mark(&self, wanted: EncryptionMark) -> Result<()> {
        let is_set = self.retrying(|| encryption_mark::apply(&self.server, wanted)).await?;
        self.encrypts.store(is_set, SeqCst);
        Ok(())
    }

    async fn sweep(&self) -> Result<u64> {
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

    async fn count(&self, tenant: Option<&TenantName>) -> Result<UsageCount> {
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
    async fn refresh_usage_count(&self, good: impl Fn(&UsageCount) -> bool) -> Result<()> {
        let _turn = self.usage_count_turn.lock().await;
        if !self.usage_count.lock().as_ref().is_some_and(good) {
            let usage_count = self.count(None).await?;
            *self.usage_count.lock() = Some(usage_count);
        }
        Ok(())
    }

    /// A stale one will do while a new one is being taken.
    fn is_usage_count_due(&self) -> bool {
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

impl<S: Server> Backend for Remote<S> {
    fn load(&self, id: &RecordId, _: Caller) -> Reply<Seen> {
        let (turn, id) = (self.0.order.read(id), id.clone());
        let mut tries = Tries::starting_now(self.0.timeout);
        self.call(|shared| async move {
            turn.wait().await;
            tries.run(&shared.server, || shared.server.load(&id)).await
        })
    }

    fn swap(&self, swap: Swap, _: Caller) -> Submitted {
        if self.0.closed.load(SeqCst) { closed() } else { self.0.submit(swap) }.into()
    }

    fn scan(&self, scan: Scan) -> Reply<Page> {
        // A listing shows the claims that were dropped just before it.
        let drained = scan.after.is_none().then(|| self.0.order.drained());
        self.call(|shared| async move {
            if let Some(drained) = drained {
                drained.await;
            }
            let mut page = shared.retrying(|| shared.server.scan(&scan)).await?;
            page.records.retain(|record| !encryption_mark::is_mark(&record.id));
            Ok(page)
        })
    }

    /// Polls, less often the longer the owner takes.
    fn changed(&self, held: &Record) -> BoxFuture<()> {
        let age = Timestamp::from(SystemTime::now()).since(held.claimed().unwrap_or_default());
        let pause = Duration::from(age) / 4;
        Box::pin(Delay::new(pause.clamp(Duration::from_millis(10), Duration::from_millis(250))))
    }

    fn sweep(&self) -> Reply<u64> {
        self.call(|shared| async move { shared.sweep().await })
    }

    fn usage(&self, tenant: &TenantName) -> Reply<Usage> {
        let tenant = tenant.clone();
        self.call(|shared| async move { Ok(shared.count(Some(&tenant)).await?.total) })
    }

    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>> {
        self.call(|shared| async move { Ok(shared.count(None).await?.by_tenant()) })
    }

    fn stats(&self) -> Reply<BackendStats> {
        self.call(|shared| async move {
            let synced = shared.retrying(|| shared.server.check()).await?.synced;
            shared
                .refresh_usage_count(|usage_count| {
                    usage_count.was_slow() && !usage_count.is_stale()
                })
                .await?;
            let usage_count = shared.usage_count.lock();
            Ok(BackendStats {
                usage: usage_count
                    .as_ref()
                    .map(|usage_count| usage_count.total)
                    .unwrap_or_default(),
                oldest_open_claim: usage_count
                    .as_ref()
                    .and_then(|usage_count| usage_count.oldest_open_claim),
                synced,
                doubts_expired: shared.server.doubts_expired(),
                engine: None,
            })
        })
    }

    fn health(&self) -> Reply<()> {
        self.call(|shared| async move {
            shared.retrying(|| shared.server.check()).await?.refusal.map_or(Ok(()), Err)?;
            shared.retrying(|| shared.server.try_writing()).await?;
            if !shared.cap.is_unlimited() && shared.is_usage_count_due() {
                shared.freshen_for_quota().await;
            }
            let total = shared.usage_count.lock().as_ref().map(|usage_count| usage_count.total);
            shared
                .cap
                .admit(Usage { open_claims: 0, ..total.unwrap_or_default() }, || "the store".into())
        })
    }

    fn close(&self) -> Reply<()> {
        self.0.closed.store(true, SeqCst);
        let (shared, drained) = (self.0.clone(), self.0.order.drained());
        Box::pin(self.0.runtime.spawn(async move {
            drained.await;
            let last_pass = shared.unused_claims.take_back_all(&shared.server, shared.timeout);
            let _left_in_doubt =
                tokio::time::timeout(shared.timeout.for_one_try(), last_pass).await;
            shared.server.disconnect();
            Ok(())
        }))
    }

    fn encrypts(&self) -> bool {
        self.0.encrypts.load(SeqCst)
    }

    fn liveness_lease(&self) -> Option<Span> {
        Some(self.0.lease)
    }

    fn renew(&self, renewals: Vec<Swap>) -> Reply<()> {
        self.call(|shared| async move {
            let bytes = |swap: &Swap| swap.write.record().map_or(0, |record| record.usage().bytes);
            let largest = renewals.iter().map(bytes).max().unwrap_or_default().max(1);
            let count = (RENEWAL_BATCH_BYTES / largest).clamp(1, RENEWAL_BATCH_COUNT) as usize;
            let shared = &shared;
            let renew = |batch| shared.retrying(move || shared.server.renew(batch));
            let batches: Vec<_> = renewals.chunks(count).map(renew).collect();
            let mut renewed = stream::iter(batches).buffer_unordered(RENEWAL_BATCHES_IN_FLIGHT);
            while let Some(renewed) = renewed.next().await {
                renewed?;
            }
            Ok(())
        })
    }
}
