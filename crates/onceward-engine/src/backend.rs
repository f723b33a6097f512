//! The engine as a [`Backend`]: which calls run on the caller's thread, and which in a lane.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_channel::oneshot;
use futures_lite::future::or;
use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, EngineStats, Page, Record, RecordId, Reply, Result,
    Scan, Seen, Submitted, Swap, Swapped, TableBackend, TenantName, Timestamp, Uncertain, Usage,
    Wait, ready,
};

use crate::config::Durability;
use crate::engine::{Core, Engine};
use crate::fault::worker_panicked;
use crate::lookup::Located;
use crate::shard::{KeyHash, Shard};
use crate::swap::{Pending, RowWrites};
use crate::sync::MutexGuard;
use crate::workers::Lane;

impl Engine {
    /// Runs `work` in a lane.
    pub(crate) fn offload<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&Core) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (core, (sender, receiver)) = (self.0.clone(), oneshot::channel());
        let sent = self.0.lanes.send(
            lane,
            Box::new(move || {
                let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&core)));
                drop(sender.send(done.unwrap_or_else(|panic| {
                    Err(core.journal.stop(crate::fault::panicked(&*panic)))
                })));
            }),
        );
        Box::pin(async move {
            sent?;
            receiver.await.map_err(|_| worker_panicked().uncertain())?
        })
    }

    /// Runs a call on a key in its lane. The key's later calls queue behind it.
    fn defer<T: Send + 'static>(
        &self,
        mut shard: MutexGuard<'_, Shard>,
        hash: KeyHash,
        call: impl FnOnce(&Core) -> Result<Pending<T>> + Send + 'static,
    ) -> Reply<T> {
        let (core, (sender, receiver)) = (self.0.clone(), oneshot::channel());
        let job = move || {
            let pending = core.journal.check().and_then(|()| call(&core));
            let mut shard = core.shards.lock(hash);
            if let Some(index) = shard.deferred.iter().position(|&deferred| deferred == hash) {
                shard.deferred.swap_remove(index);
            }
            drop(shard);
            core.journal.submit(Caller::Async);
            drop(sender.send(core.settle(pending)));
        };
        if let Err(error) = self.0.lanes.send(Lane::Key(hash), Box::new(job)) {
            return ready(Err(error));
        }
        shard.deferred.push(hash);
        Box::pin(async { receiver.await.map_err(|_| worker_panicked().uncertain())?.await })
    }

    pub(crate) fn answer<T: Send + 'static>(
        &self,
        pending: Result<Pending<T>>,
        caller: Caller,
    ) -> Reply<T> {
        if pending.as_ref().is_ok_and(|pending| pending.wrote) {
            self.0.journal.submit(caller);
        }
        Box::pin(self.0.settle(pending))
    }

    fn decided(&self, pending: Result<Pending<Swapped>>, caller: Caller) -> Submitted {
        let Pending { answer, ticket, wrote } = match pending {
            Ok(pending) => pending,
            Err(error) => return ready(Err(error)).into(),
        };
        if wrote {
            self.0.journal.submit(caller);
        }
        Submitted::decided(answer, ticket)
    }
}

impl Core {
    fn read<'a>(
        &'a self,
        shard: MutexGuard<'a, Shard>,
        hash: KeyHash,
        id: &RecordId,
    ) -> Result<Pending<Seen>> {
        Ok(Pending::read(self.locate(shard, hash, id)?.seen(id, self.now())))
    }

    fn stats(&self) -> Result<BackendStats> {
        let (now, storage) = (self.now(), self.archive.storage());
        let oldest_claims = self.shards.each().filter_map(|shard| shard.hot.oldest_claim(now));
        let oldest_open_claim = oldest_claims.min().map(|at| now.since(at).into());
        let first_expired = self.catalog.read().first_expired(now);
        let engine = EngineStats {
            disk_bytes: self.journal.allocated()?
                + storage.allocated()?
                + storage.reserve.allocated()?,
            sweep_lag: first_expired
                .map(|(key, _)| now.since(key.expires_at).into())
                .unwrap_or_default(),
            clock_lag: self.clock.source.wall().since(now).into(),
            ..self.journal.stats()
        };
        Ok(BackendStats {
            usage: self.ledger.lock().total,
            oldest_open_claim,
            synced: self.config.durability == Durability::Synced,
            engine: Some(engine),
        })
    }
}

impl Backend for Engine {
    fn load(&self, id: &RecordId, caller: Caller) -> Reply<Seen> {
        let core = &*self.0;
        if let Err(error) = core.journal.check() {
            return ready(Err(error));
        }
        let hash = core.shards.hash(id.as_bytes());
        let shard = core.shards.lock(hash);
        if !shard.deferred.contains(&hash)
            && (caller == Caller::Blocking || Core::is_in_memory(&shard, hash, id))
        {
            return self.answer(core.read(shard, hash, id), caller);
        }
        if let Err(error) = core.lanes.admit(hash) {
            return ready(Err(error));
        }
        let id = id.clone();
        self.defer(shard, hash, move |core| core.read(core.shards.lock(hash), hash, &id))
    }

    fn swap(&self, mut swap: Swap, caller: Caller) -> Submitted {
        let (core, no_rows) = (&*self.0, RowWrites::default());
        if let Err(error) = core.journal.check() {
            return self.decided(Err(error), caller);
        }
        if swap.admits() && core.lanes.deferred_bytes.load(Relaxed) > 64 << 20 {
            let refusal = onceward_core::Error::new(
                onceward_core::ErrorKind::Unavailable,
                "over 64 MiB of results are waiting for the disk",
            );
            return self.decided(Err(refusal), caller);
        }
        let hash = core.shards.hash(swap.write.id().as_bytes());
        let mut shard = core.shards.lock(hash);
        shard.hot.prefetch_room(&swap.write);
        if !shard.deferred.contains(&hash) {
            if Core::is_in_memory(&shard, hash, swap.write.id()) {
                match core.try_swap(Located { shard, hash, archived: None }, &mut swap, &no_rows) {
                    Ok(Ok(pending)) => return self.decided(Ok(pending), caller),
                    Err(error) => return self.decided(Err(error), caller),
                    Ok(Err(_journal_full)) => shard = core.shards.lock(hash),
                }
            }
            if caller == Caller::Blocking {
                drop(shard);
                return self.decided(core.swap_waiting(hash, swap, &no_rows), caller);
            }
        }
        if let (true, Err(error)) = (swap.admits(), core.lanes.admit(hash)) {
            return self.decided(Err(error), caller);
        }
        let bytes = swap.write.record().map_or(0, |record| record.usage().bytes);
        core.lanes.deferred_bytes.fetch_add(bytes, Relaxed);
        self.defer(shard, hash, move |core| {
            let swapped = core.swap_waiting(hash, swap, &no_rows);
            core.lanes.deferred_bytes.fetch_sub(bytes, Relaxed);
            swapped
        })
        .into()
    }

    fn poll_durable(&self, wait: &mut Wait, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.journal.poll_durable(wait, context)
    }

    fn scan(&self, scan: Scan) -> Reply<Page> {
        self.offload(Lane::Chores, move |core| {
            core.scan(&scan).map_err(|error| core.archive_failed(error))
        })
    }

    fn changed(&self, held: &Record) -> BoxFuture<()> {
        let core = &self.0;
        let stopped = core.journal.listen_for_stop();
        let hash = core.shards.hash(held.id.as_bytes());
        let mut shard = core.shards.lock(hash);
        let unchanged = shard.hot.get_mut(hash, &held.id).filter(|hot| {
            core.journal.check().is_ok()
                && hot.standing.is_some_and(|standing| standing.version == held.version)
        });
        let Some(hot) = unchanged else { return Box::pin(async {}) };
        let changed = or(hot.watchers.get_or_insert_default().listen(), stopped);
        drop(shard);
        match held.held_until() {
            Timestamp::NEVER => Box::pin(changed),
            lease_end => {
                Box::pin(or(changed, core.clock.source.sleep(lease_end.since(core.now()))))
            }
        }
    }

    fn sweep(&self) -> Reply<u64> {
        self.offload(Lane::Chores, Core::sweep_all)
    }

    fn usage(&self, tenant: &TenantName) -> Reply<Usage> {
        ready(self.0.journal.check().map(|()| self.0.ledger.lock().usage(tenant.prefix())))
    }

    fn stats(&self) -> Reply<BackendStats> {
        ready(self.0.stats())
    }

    fn health(&self) -> Reply<()> {
        let core = &self.0;
        let has_space = core.journal.check().and_then(|()| core.check_space());
        let usage = Usage { open_claims: 0, ..core.ledger.lock().total };
        ready(has_space.and_then(|()| core.config.cap.admit(usage, || "the store".into())))
    }

    fn close(&self) -> Reply<()> {
        self.offload(Lane::Chores, Core::close)
    }

    fn tables(&self) -> Option<&dyn TableBackend> {
        Some(self)
    }
}
