//! The open store as a [`Backend`]: which calls run on the caller's thread, and which on a worker's.

#[cfg(test)]
mod interleavings;
mod presence;
mod threads;
mod transact;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_channel::oneshot;
use futures_lite::future::or;
use onceward_core::callback::{self, contain};
use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, EngineStats, Error, Expect, Page, Record, RecordId,
    Reply, Result, Scan, Seen, Span, Submitted, Swap, TableBackend, TenantName, Timestamp,
    Uncertain, Usage, Wait, ready,
};
use presence::Presence;

use crate::base::config::{Config, Durability, Threads};
use crate::base::fault::{broken, catch_panic, closed};
use crate::base::workers::{self, Worker, Workers};
use crate::format::hash::KeyHash;
use crate::fs::{Directory, FileSystem, Lock};
use crate::keyspace::{Blocked, CLOCK_ROW, Pending, Thread};
use crate::open::{self, OpenStore};
use crate::operator::{self, Progress, Verified};
use crate::tables::{RowWrites, TableRow};

/// About what a queued call takes in memory, beyond its result.
const QUEUED_CALL_BYTES: u64 = 512;

/// An open store. Dropping it closes it.
pub struct Engine {
    shared: Arc<Shared>,
    transactions: transact::Turns,
}

/// What the handle and the threads share.
struct Shared {
    store: OpenStore,
    workers: Workers,
    presence: Presence,
    file_system: FileSystem,
    /// Last, so that it is dropped last. `None` once the store is closed.
    directory_lock: parking_lot::Mutex<Option<Lock>>,
}

/// A piece of background work, for an engine with [`Threads::Manual`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Write and sync the open group.
    Flush,
    /// Sync what relaxed mode has written, and seal the last group.
    Seal,
    /// Checkpoint the acknowledged writes.
    Checkpoint,
    /// Look at the files and the wall clock, end lapsed claims, checkpoint, and free what has expired.
    Sweep,
    /// Run the calls that wait for a worker.
    Deferred,
}

impl Engine {
    /// Opens the store in `directory`, and recovers it.
    pub fn open(directory: &dyn Directory, config: Config) -> Result<Self> {
        let (wake_upkeep, upkeep_woken) = crossbeam_channel::bounded(1);
        let (store, lock) = open::open(directory, config, wake_upkeep)?;
        if store.config.keeps_doubts {
            operator::keep_doubts(&store)?;
        }
        let shared = Shared {
            workers: Workers::new(store.config.threads),
            store,
            presence: Presence::of(directory),
            file_system: directory.file_system(),
            directory_lock: Some(lock).into(),
        };
        let engine = Self { shared: shared.into(), transactions: Default::default() };
        if engine.shared.store.config.threads == Threads::Own {
            threads::start(&engine.shared, upkeep_woken)?;
        }
        Ok(engine)
    }

    /// Does one piece of background work on this thread.
    pub fn step(&self, step: Step) -> Result<()> {
        let OpenStore { keyspace, upkeep, .. } = &self.shared.store;
        match step {
            Step::Flush => keyspace.journal.drain()?,
            Step::Seal => keyspace.journal.sync().map(|()| keyspace.journal.seal())?,
            Step::Checkpoint => _ = upkeep.checkpoint()?,
            Step::Sweep => _ = self.shared.watch_machine().and_then(|()| upkeep.sweep_all())?,
            Step::Deferred => self.shared.workers.run_queued(),
        }
        Ok(())
    }

    /// Stops the store as a fault would, for tests of what its callers do then.
    pub fn stop(&self, cause: Error) {
        self.shared.store.keyspace.journal.stop(cause);
    }

    /// How far the times that callers see are ahead of those in the store's files.
    pub fn calendar_offset(&self) -> Span {
        self.shared.store.keyspace.clock.calendar_offset()
    }

    /// The next rows of the callers' tables, of all tenants. It is empty after the last.
    pub fn rows(&self, after: Option<&TableRow>) -> Result<Vec<TableRow>> {
        let clock_row = TableRow { stored_key: CLOCK_ROW.into(), value: Vec::new() };
        operator::scan_rows(&self.shared.store, after.or(Some(&clock_row)))
    }

    /// Checks all that was acknowledged before the call, while claims go on.
    pub fn verify(&self, progress: Progress) -> Reply<Verified> {
        self.on_worker(Worker::Operator, move |shared| operator::verify(&shared.store, &progress))
    }

    /// Copies all that was acknowledged before the call into a new store or an earlier backup,
    /// while claims go on. What it copies is verified on the way.
    pub fn backup(&self, destination: impl Directory, progress: Progress) -> Reply<Verified> {
        self.on_worker(Worker::Operator, move |shared| {
            shared.watch_machine()?;
            operator::backup(&shared.store, &destination, &progress)
        })
    }

    /// Starts a swap, and says whether the journal must be told to flush it.
    fn append(&self, mut swap: Swap, caller: Caller) -> (Submitted, bool) {
        let swap_waiting = |store: &OpenStore, swap: &mut Swap| {
            store
                .upkeep
                .with_room(|| store.keyspace.swap(swap, &RowWrites::default(), Thread::Workers))
        };
        let store = &self.shared.store;
        store.keyspace.clock.move_from_calendar(&mut swap.write);
        let pending =
            match store.keyspace.swap(&mut swap, &RowWrites::default(), Thread::Callers(caller)) {
                Ok(pending) => Ok(pending),
                Err(Blocked::Failed(error)) => Err(error),
                Err(Blocked::NeedsRoom(_)) if caller == Caller::Blocking => {
                    self.shared.stop_on_fault(|| swap_waiting(store, &mut swap))
                }
                Err(Blocked::NeedsRoom(_) | Blocked::NeedsWorker) => {
                    let bytes = swap.write.record().map_or(0, |record| record.usage().bytes);
                    let is_owners = matches!(swap.expect, Expect::Held(_));
                    let call = (store.keyspace.hash(swap.write.id()), bytes, is_owners);
                    return (
                        self.queue_call(call, move |store| swap_waiting(store, &mut swap)).into(),
                        false,
                    );
                }
            };
        match pending {
            Ok(Pending { answer, ticket, appended }) => {
                (Submitted::decided(answer, ticket), appended.is_some_and(|it| it.needs_submit))
            }
            Err(error) => (ready(Err(error)).into(), false),
        }
    }

    fn on_worker<T: Send + 'static>(
        &self,
        worker: Worker,
        work: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (shared, (sender, receiver)) = (self.shared.clone(), oneshot::channel());
        let job = move || {
            let done = shared.stop_on_fault(|| work(&shared));
            contain(|| drop(sender.send(done)));
        };
        let sent = self.shared.workers.send(worker, Box::new(job));
        Box::pin(async move {
            sent?;
            receiver.await.map_err(|_| broken("a worker answers each job").uncertain())?
        })
    }

    /// Runs a call on a key on that key's worker. The key's later calls queue behind it.
    fn queue_call<T: Send + 'static>(
        &self,
        (hash, bytes, is_owners): (KeyHash, u64, bool),
        call: impl FnOnce(&OpenStore) -> Result<Pending<T>> + Send + 'static,
    ) -> Reply<T> {
        if let Err(error) =
            self.shared.store.keyspace.enqueue(hash, QUEUED_CALL_BYTES + bytes, is_owners)
        {
            return ready(Err(error));
        }
        let answered = self.on_worker(Worker::Keys(hash.bucket()), move |shared| {
            let pending = call(&shared.store);
            shared.store.keyspace.dequeue(hash, QUEUED_CALL_BYTES + bytes);
            Ok(shared.answer(pending?, Caller::Async))
        });
        Box::pin(async { answered.await?.await })
    }
}

impl Shared {
    /// Resolves to the answer once it may be given.
    fn answer<T: Send + 'static>(&self, pending: Pending<T>, caller: Caller) -> Reply<T> {
        if pending.appended.is_some_and(|appended| appended.needs_submit) {
            self.store.keyspace.journal.submit(caller);
        }
        let (journal, mut wait) = (self.store.keyspace.journal.clone(), Wait::from(pending.ticket));
        Box::pin(async move {
            match poll_fn(|context| journal.poll_durable(&mut wait, context)).await {
                Ok(()) => Ok(pending.answer),
                Err(error) if pending.appended.is_some() => Err(error.uncertain()),
                Err(error) => Err(error),
            }
        })
    }

    /// A record or row that fails its checksum concerns one call. A panic, or a fault that redb
    /// cannot go on after, stops the store.
    fn stop_on_fault<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let stop = |error| self.store.keyspace.journal.stop(error);
        let fail = |error: Error| match self.store.catalog.storage().check() {
            Err(fault) if !error.store_stopped() => stop(fault),
            _ => error,
        };
        catch_panic(work).map_err(|panic| stop(panic).uncertain())?.map_err(fail)
    }

    /// Stops the store if its files were removed.
    fn check_presence(&self) -> Result<()> {
        let journal = &self.store.keyspace.journal;
        journal.check().and_then(|()| self.presence.check().map_err(|error| journal.stop(error)))
    }

    /// The same, and saves a step of the wall clock that no write has come upon.
    fn watch_machine(&self) -> Result<()> {
        let OpenStore { keyspace, upkeep, .. } = &self.store;
        self.check_presence()?;
        upkeep.with_room(|| keyspace.save_clock_step(keyspace.clock.now()))?;
        keyspace.journal.submit(Caller::Async);
        Ok(())
    }

    /// It joins no thread, because it may run on one of them. Once it returns, none writes to a file.
    fn close(&self) -> Result<()> {
        self.workers.finish_key_calls();
        let (OpenStore { keyspace, upkeep, catalog, .. }, mut lock) =
            (&self.store, self.directory_lock.lock());
        if lock.is_none() {
            return Ok(());
        }
        // The journal comes first, because a full or damaged archive must not keep it from the disk.
        let sync = || keyspace.journal.drain().and_then(|()| keyspace.journal.sync());
        let synced = sync().and_then(|()| self.watch_machine()).and_then(|()| sync());
        keyspace.journal.seal();
        let checkpointed = synced.and_then(|()| upkeep.checkpoint_all());
        keyspace.journal.stop(closed());
        keyspace.journal.wait_until_idle();
        upkeep.wait_until_idle();
        catalog.close();
        *lock = None;
        checkpointed.map(drop)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Nothing acknowledged depends on it: the next opening recovers either way.
        let shared = self.shared.clone();
        let close = move || drop(catch_panic(|| shared.close()));
        // A waker may drop the last handle, and closing would then wait for its own thread.
        if callback::is_running() { drop(workers::spawn("onceward-close", close)) } else { close() }
    }
}

impl Backend for Engine {
    fn swap(&self, swap: Swap, caller: Caller) -> Submitted {
        let (submitted, needs_submit) = self.append(swap, caller);
        if needs_submit {
            self.shared.store.keyspace.journal.submit(caller);
        }
        submitted
    }

    fn swap_many(&self, swaps: Vec<Swap>, caller: Caller) -> Vec<Submitted> {
        let submitted = swaps.into_iter().map(|swap| self.append(swap, caller).0).collect();
        self.shared.store.keyspace.journal.submit(caller);
        submitted
    }

    fn poll_durable(&self, wait: &mut Wait, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.shared.store.keyspace.journal.poll_durable(wait, context)
    }

    fn load(&self, id: &RecordId, caller: Caller) -> Reply<Seen> {
        let keyspace = &self.shared.store.keyspace;
        match keyspace.read(id, Thread::Callers(caller)) {
            Ok(pending) => self.shared.answer(pending, caller),
            Err(Blocked::Failed(error)) => ready(Err(error)),
            Err(Blocked::NeedsWorker | Blocked::NeedsRoom(_)) => {
                let (call, id) = ((keyspace.hash(id), 0, false), id.clone());
                self.queue_call(call, move |store| {
                    store.keyspace.read(&id, Thread::Workers).map_err(Blocked::into_error)
                })
            }
        }
    }

    fn scan(&self, scan: Scan) -> Reply<Page> {
        self.on_worker(Worker::Chores, move |shared| {
            Ok(shared.store.keyspace.clock.listed(operator::scan(&shared.store, &scan)?))
        })
    }

    fn changed(&self, held: &Record) -> BoxFuture<()> {
        let keyspace = &self.shared.store.keyspace;
        let stopped = keyspace.journal.listen_for_stop();
        let Some(written) = keyspace.watch(held) else { return Box::pin(async {}) };
        let clock = &keyspace.clock;
        match held.held_until() {
            Timestamp::NEVER => Box::pin(or(written, stopped)),
            end => Box::pin(or(
                or(written, stopped),
                clock.source.sleep(end.since(clock.calendar_time(clock.now()))),
            )),
        }
    }

    fn sweep(&self) -> Reply<u64> {
        self.on_worker(Worker::Chores, |shared| shared.store.upkeep.sweep_all())
    }

    fn usage(&self, tenant: &TenantName) -> Reply<Usage> {
        let keyspace = &self.shared.store.keyspace;
        ready(keyspace.journal.check().map(|()| keyspace.usage.lock().of_tenant(tenant.prefix())))
    }

    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>> {
        ready(Ok(self.shared.store.keyspace.usage.lock().by_tenant()))
    }

    fn stats(&self) -> Reply<BackendStats> {
        let store @ OpenStore { keyspace, .. } = &self.shared.store;
        let now = keyspace.clock.now();
        let (held, lapsed): (Vec<_>, Vec<_>) =
            keyspace.open_claims(|_| true).into_iter().partition(|claim| claim.is_held(now));
        let oldest_claim = held.iter().filter_map(|claim| claim.claimed()).min();
        let mut usage = keyspace.usage.lock().total;
        usage.abandoned += lapsed.len() as u64;
        let disk_bytes = store
            .data_bytes()
            .and_then(|data_bytes| Ok(data_bytes + keyspace.reserve.allocated()?));
        ready(disk_bytes.map(|disk_bytes| BackendStats {
            usage,
            oldest_open_claim: oldest_claim.map(|claimed| now.since(claimed).into()),
            synced: store.config.durability == Durability::Synced
                && self.shared.file_system != FileSystem::Memory,
            doubts_expired: keyspace.doubts_expired.load(Relaxed),
            engine: Some(EngineStats {
                disk_bytes,
                sweep_lag: now.since(store.upkeep.first_expiry()).into(),
                clock_lag: keyspace.clock.lag().into(),
                ..keyspace.journal.stats()
            }),
        }))
    }

    fn health(&self) -> Reply<()> {
        let keyspace = &self.shared.store.keyspace;
        let has_room = self.shared.check_presence().and_then(|()| keyspace.check_room());
        let usage = Usage { open_claims: 0, ..keyspace.usage.lock().total };
        ready(has_room.and_then(|()| keyspace.cap.admit(usage, || "the store".into())))
    }

    fn close(&self) -> Reply<()> {
        self.on_worker(Worker::Chores, Shared::close)
    }

    fn encrypts(&self) -> bool {
        self.shared.store.keyspace.encrypts
    }

    fn tables(&self) -> Option<&dyn TableBackend> {
        Some(self)
    }
}
