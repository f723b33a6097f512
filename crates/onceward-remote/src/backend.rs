//! Connects to a server, and offers it to a store as a [`Backend`].

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use futures_timer::Delay;
use futures_util::{StreamExt, stream};
use onceward::{Op, Store, internal};
use onceward_core::callback::{contain, with_contained_waker};
use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, EncryptionMark, Error, ErrorKind, IdHash, Page,
    Record, RecordId, Reply, Result, Scan, Seen, Span, Submitted, Swap, TenantName, Timestamp,
    Usage, ready,
};

use crate::client::Client;
use crate::encryption_mark;
use crate::retry::Tries;
use crate::server::Server;
use crate::settings::{Settings, Timeout};
use crate::upkeep::{
    keep_doubts_regularly, read_mark_regularly, sweep_regularly, take_back_regularly,
};

const RENEWAL_BATCH_COUNT: u64 = 128;
/// A renewal carries the claim's recovery point, which may be large.
const RENEWAL_BATCH_BYTES: u64 = 1 << 20;
const RENEWAL_BATCHES_IN_FLIGHT: usize = 2;

/// A [`Backend`] on a server.
pub struct Remote<S>(Arc<Client<S>>);

/// Opens a store on the server that `make` describes.
pub fn connect<S: Server>(
    settings: Settings,
    make: impl FnOnce(Timeout) -> Result<S> + Send + 'static,
) -> Op<Store> {
    internal::op(async move {
        let ((lease, timeout), own) =
            (settings.checked()?, internal::backend_settings(&settings.store)?);
        let remote = Remote(Client::start(make(timeout)?, lease, timeout, own.cap)?.into());
        let condition = remote.call(move |client| async move {
            client.retrying(|| client.server.prepare()).await?;
            client.retrying(|| client.server.check()).await
        });
        if !condition.await?.synced {
            contain(
                || tracing::warn!(target: "onceward", "{} is not known to sync before it answers: a crash of the server can lose keys", S::NAME),
            );
        }
        remote.call(|client| async move { client.apply_mark(own.encryption_mark).await }).await?;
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

    fn call<T: Send + 'static, F>(&self, work: impl FnOnce(Arc<Client<S>>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if self.0.closed.load(SeqCst) {
            return closed();
        }
        Box::pin(with_contained_waker(self.0.runtime.spawn(work(self.0.clone()))))
    }
}

impl<S: Server> Backend for Remote<S> {
    fn load(&self, id: &RecordId, _: Caller) -> Reply<Seen> {
        let (turn, id) = (self.0.order.read(id), id.clone());
        let mut tries = Tries::starting_now(self.0.timeout);
        self.call(|client| async move {
            turn.wait().await;
            tries.run(&client.server, || client.server.load(&id)).await
        })
    }

    fn hash(&self, id: &RecordId) -> IdHash {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        IdHash(HASHER.hash_one(id))
    }

    fn write(&self, swaps: &mut [Swap], _: Caller, submitted: &mut dyn FnMut(Submitted)) {
        for swap in swaps {
            let is_closed = self.0.closed.load(SeqCst);
            submitted(if is_closed { closed() } else { self.0.submit(swap.clone()) }.into());
        }
    }

    fn scan(&self, scan: Scan) -> Reply<Page> {
        // A listing shows the claims that were dropped just before it.
        let drained = scan.after.is_none().then(|| self.0.order.drained());
        self.call(|client| async move {
            if let Some(drained) = drained {
                drained.await;
            }
            let mut page = client.retrying(|| client.server.scan(&scan)).await?;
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
        self.call(|client| async move { client.sweep().await })
    }

    fn usage(&self, tenant: &TenantName) -> Reply<Usage> {
        let tenant = tenant.clone();
        self.call(|client| async move { Ok(client.count(Some(&tenant)).await?.total) })
    }

    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>> {
        self.call(|client| async move { Ok(client.count(None).await?.by_tenant()) })
    }

    fn stats(&self) -> Reply<BackendStats> {
        self.call(|client| async move {
            let synced = client.retrying(|| client.server.check()).await?.synced;
            client
                .refresh_usage_count(|usage_count| {
                    usage_count.was_slow() && !usage_count.is_stale()
                })
                .await?;
            let usage_count = client.usage_count.lock();
            Ok(BackendStats {
                is_guest: false,
                host_changes: 0,
                usage: usage_count
                    .as_ref()
                    .map(|usage_count| usage_count.total)
                    .unwrap_or_default(),
                oldest_open_claim: usage_count
                    .as_ref()
                    .and_then(|usage_count| usage_count.oldest_open_claim),
                synced,
                doubts_expired: client.server.doubts_expired(),
                engine: None,
            })
        })
    }

    fn health(&self) -> Reply<()> {
        self.call(|client| async move {
            client.retrying(|| client.server.check()).await?.refusal.map_or(Ok(()), Err)?;
            client.retrying(|| client.server.try_writing()).await?;
            if !client.cap.is_unlimited() && client.is_usage_count_due() {
                client.freshen_for_quota().await;
            }
            let total = client.usage_count.lock().as_ref().map(|usage_count| usage_count.total);
            client
                .cap
                .admit(Usage { open_claims: 0, ..total.unwrap_or_default() }, || "the store".into())
        })
    }

    fn close(&self) -> Reply<()> {
        self.0.closed.store(true, SeqCst);
        let (client, drained) = (self.0.clone(), self.0.order.drained());
        Box::pin(self.0.runtime.spawn(async move {
            drained.await;
            let last_pass = client.unused_claims.take_back_all(&client.server, client.timeout);
            let _left_in_doubt =
                tokio::time::timeout(client.timeout.for_one_try(), last_pass).await;
            client.server.disconnect();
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
        self.call(|client| async move {
            let bytes = |swap: &Swap| swap.write.record().map_or(0, |record| record.usage().bytes);
            let largest = renewals.iter().map(bytes).max().unwrap_or_default().max(1);
            let count = (RENEWAL_BATCH_BYTES / largest).clamp(1, RENEWAL_BATCH_COUNT) as usize;
            let client = &client;
            let renew = |batch| client.retrying(move || client.server.renew(batch));
            let batches: Vec<_> = renewals.chunks(count).map(renew).collect();
            let mut renewed = stream::iter(batches).buffer_unordered(RENEWAL_BATCHES_IN_FLIGHT);
            while let Some(renewed) = renewed.next().await {
                renewed?;
            }
            Ok(())
        })
    }
}
