//! The open store as a [`Backend`]: which calls run on the caller's thread, and which on a worker's.

mod hosting;
#[cfg(test)]
mod interleavings;
mod threads;
mod transact;
mod write;

use std::future::poll_fn;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_channel::oneshot;
use futures_lite::future::or;
use onceward_core::callback::{self, contain};
use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, EngineStats, Error, IdHash, Page, Record, RecordId,
    Reply, Result, Scan, Seen, Span, Submitted, Swap, TableBackend, TenantName, Timestamp,
    Uncertain, Usage, Wait, ready,
};

use crate::base::config::{Config, Durability, Threads};
use crate::base::fault::{broken, catch_panic, closed};
use crate::base::pool::spawn;
use crate::base::workers::{Worker, Workers};
use crate::fs::{Directory, FileSystem, Lock, OsDirectory};
use crate::keyspace::{Blocked, CLOCK_ROW, CallKind, Keyspace, Pending, QueuedCall, Thread};
use crate::open::{self, OpenStore};
use crate::operator::{self, Progress, Verified};
use crate::tables::TableRow;

/// An open store. Dropping it closes it.
pub struct Engine {
    state: Arc<EngineState>,
}

/// What the handle and the threads share.
struct EngineState {
    store: OpenStore,
    workers: Workers,
    file_system: FileSystem,
    /// Last, so that it is dropped last. `None` once the store is closed.
    directory_lock: parking_lot::Mutex<Option<Lock>>,
}

/// It leaves the queue also if its job never starts.
struct PlaceInQueue(Arc<Keyspace>, QueuedCall);

impl Drop for PlaceInQueue {
    fn drop(&mut self) {
        self.0.dequeue(&self.1);
    }
}

/// A piece of background work, for an engine with [`Threads::Manual`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Write the open group, and sync it if an entry in it needs that.
    Flush,
    /// Sync what was answered without a sync, and seal the last group.
    Seal,
    /// Checkpoint the written groups.
    Checkpoint,
    /// Look at the files and the wall clock, end lapsed claims, free what has expired, and clean.
    Sweep,
    /// Do one step of the cleaning that is due.
    Clean,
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
        let state = EngineState {
            workers: Workers::new(store.config.threads),
            store,
            file_system: directory.file_system(),
            directory_lock: Some(lock).into(),
        };
        let engine = Self { state: state.into() };
        if engine.state.store.config.threads != Threads::Manual {
            threads::start(&engine.state, upkeep_woken)?;
        }
        Ok(engine)
    }

    /// Does one piece of background work on this thread.
    pub fn run(&self, task: Task) -> Result<()> {
        let OpenStore { keyspace, upkeep, .. } = &self.state.store;
        match task {
            Task::Flush => keyspace.journal.drain()?,
            Task::Seal => keyspace.journal.sync().map(|()| keyspace.journal.seal())?,
            Task::Checkpoint => _ = upkeep.checkpoint()?,
            Task::Sweep => _ = self.state.watch_machine().and_then(|()| upkeep.sweep_all())?,
            Task::Clean => _ = upkeep.clean_step()?,
            Task::Deferred => self.state.workers.run_queued(),
        }
        Ok(())
    }

    /// Stops the store as a fault would, for tests of what its callers do then.
    pub fn stop(&self, cause: Error) {
        self.state.store.keyspace.journal.stop(cause);
    }

    /// How far the times that callers see are ahead of those in the store's files.
    pub fn calendar_offset(&self) -> Span {
        self.state.store.keyspace.clock.calendar_offset()
    }

    /// The next rows of the callers' tables, of all tenants. It is empty after the last.
    pub fn rows(&self, after: Option<&TableRow>) -> Result<Vec<TableRow>> {
        let clock_row = TableRow { stored_key: CLOCK_ROW.into(), value: Vec::new() };
        operator::scan_rows(&self.state.store, after.or(Some(&clock_row)))
    }

    /// Checks all that was acknowledged before the call, while claims go on.
    pub fn verify(&self, progress: Progress) -> Reply<Verified> {
        self.on_worker(Worker::Operator, move |state| operator::verify(&state.store, &progress))
    }

    /// Copies all that was acknowledged before the call into a new store or an earlier backup,
    /// while claims go on. What it copies is verified on the way.
    pub fn backup(&self, destination: impl Directory, progress: Progress) -> Reply<Verified> {
        self.on_worker(Worker::Operator, move |state| {
            state.watch_machine()?;
            operator::backup(&state.store, &destination, &progress)
        })
    }

    fn on_worker<T: Send + 'static>(
        &self,
        worker: Worker,
        work: impl FnOnce(&EngineState) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (state, (sender, receiver)) = (self.state.clone(), oneshot::channel());
        let job = move || {
            let done = state.stop_on_fault(|| work(&state));
            contain(|| drop(sender.send(done)));
        };
        let sent = self.state.workers.send(worker, Box::new(job));
        Box::pin(async move {
            sent?;
            receiver.await.map_err(|_| broken("a worker answers each job").uncertain())?
        })
    }

    /// Runs a call on a key on that key's worker. The key's later calls queue behind it.
    fn queue_call<T: Send + 'static>(
        &self,
        mut queued: QueuedCall,
        call: impl FnOnce(&OpenStore) -> Result<Pending<T>> + Send + 'static,
    ) -> Reply<T> {
        if let Err(error) = self.state.store.keyspace.enqueue(&mut queued) {
            return ready(Err(error));
        }
        let place = PlaceInQueue(self.state.store.keyspace.clone(), queued);
        let answered = self.on_worker(queued.worker, move |state| {
            let pending = call(&state.store);
            drop(place);
            Ok(state.answer(pending?, Caller::Async))
        });
        Box::pin(async { answered.await?.await })
    }
}

impl EngineState {
    /// Resolves to the answer once it may be given.
    fn answer<T: Send + 'static>(&self, pending: Pending<T>, caller: Caller) -> Reply<T> {
        if pending.appended.is_some_and(|appended| appended.needs_submit) {
            self.store.keyspace.journal.submit(self.as_caller(caller));
        }
        self.flush_for_caller();
        let (journal, mut wait) = (self.store.keyspace.journal.clone(), Wait::from(pending.ticket));
        Box::pin(async move {
            match poll_fn(|context| journal.poll_durable(&mut wait, context)).await {
                Ok(()) => Ok(pending.answer),
                Err(error) if pending.appended.is_some() => Err(error.uncertain()),
                Err(error) => Err(error),
            }
        })
    }

    /// With [`Threads::Callers`], every call may block.
    #[inline]
    fn as_caller(&self, caller: Caller) -> Caller {
        if self.workers.run_on_callers() { Caller::Blocking } else { caller }
    }

    /// With [`Threads::Callers`], makes all that was written ready to be answered.
    fn flush_for_caller(&self) {
        if self.workers.run_on_callers() {
            // A failure has stopped the store, which each wait for a ticket reports.
            let _ = self.store.keyspace.journal.drain();
        }
    }

    /// A record or row that fails its checksum concerns one call. A panic, or a fault that redb
    /// cannot go on after, stops the store.
    fn stop_on_fault<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let stop = |error| self.store.keyspace.journal.stop(error);
        let fail = |error: Error| match self.store.catalog.check() {
            Err(fault) if !error.store_stopped() => stop(fault),
            _ => error,
        };
        catch_panic(work).map_err(|panic| stop(panic).uncertain())?.map_err(fail)
    }

    /// Stops the store if its files were removed.
    fn check_presence(&self) -> Result<()> {
        let journal = &self.store.keyspace.journal;
        journal.check()?;
        self.store.upkeep.presence.check().map_err(|error| journal.stop(error))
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
        keyspace.journal.begin_close();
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
        let state = self.state.clone();
        let close = move || drop(catch_panic(|| state.close()));
        // A waker may drop the last handle, and closing would then wait for its own thread.
        if callback::is_running() { drop(spawn("onceward-close", close)) } else { close() }
    }
}

impl Backend for Engine {
    fn hash(&self, id: &RecordId) -> IdHash {
        self.state.store.keyspace.hasher.whole_hash(id.as_bytes())
    }

    fn write(&self, swaps: &mut [Swap], caller: Caller, submitted: &mut dyn FnMut(Submitted)) {
        self.write_all(swaps, caller, submitted);
    }

    fn poll_durable(&self, wait: &mut Wait, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.state.store.keyspace.journal.poll_durable(wait, context)
    }

    fn room_for_batch(&self) -> Option<BoxFuture<()>> {
        Some(Box::pin(self.state.store.keyspace.queued_bytes.wait_of_batches()?))
    }

    fn load(&self, id: &RecordId, caller: Caller) -> Reply<Seen> {
        let (keyspace, caller) = (&self.state.store.keyspace, self.state.as_caller(caller));
        match keyspace.read(id, Thread::Callers(caller)) {
            Ok(pending) => self.state.answer(pending, caller),
            Err(Blocked::Failed(error)) => ready(Err(error)),
            Err(Blocked::NeedsWorker | Blocked::NeedsRoom(_)) => {
                let (hash, id) = (keyspace.hash(id), id.clone());
                let call =
                    QueuedCall::new(hash, Worker::for_lookups(hash.bucket()), CallKind::Single, 0);
                self.queue_call(call, move |store| {
                    store.keyspace.read(&id, Thread::Workers).map_err(Blocked::into_error)
                })
            }
        }
    }

    fn scan(&self, scan: Scan) -> Reply<Page> {
        self.on_worker(Worker::Maintenance, move |state| {
            Ok(state.store.keyspace.clock.listed(operator::scan(&state.store, &scan)?))
        })
    }

    fn changed(&self, held: &Record) -> BoxFuture<()> {
        let keyspace = &self.state.store.keyspace;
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
        self.on_worker(Worker::Maintenance, |state| state.store.upkeep.sweep_all())
    }

    fn usage(&self, tenant: &TenantName) -> Reply<Usage> {
        let keyspace = &self.state.store.keyspace;
        ready(
            keyspace
                .journal
                .check()
                .map(|()| keyspace.journal.lock().usage().of_tenant(tenant.prefix())),
        )
    }

    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>> {
        ready(Ok(self.state.store.keyspace.journal.lock().usage().by_tenant()))
    }

    fn stats(&self) -> Reply<BackendStats> {
        let store @ OpenStore { keyspace, .. } = &self.state.store;
        let now = keyspace.clock.now();
        let (held, lapsed): (Vec<_>, Vec<_>) =
            keyspace.open_claims(|_| true).into_iter().partition(|claim| claim.is_held(now));
        let oldest_claim = held.iter().filter_map(|claim| claim.claimed()).min();
        let mut usage = keyspace.journal.lock().usage().total;
        usage.abandoned += lapsed.len() as u64;
        let disk_bytes = store
            .data_bytes()
            .and_then(|data_bytes| Ok(data_bytes + keyspace.reserve.allocated()?));
        ready(disk_bytes.map(|disk_bytes| BackendStats {
            usage,
            oldest_open_claim: oldest_claim.map(|claimed| now.since(claimed).into()),
            synced: store.config.durability == Durability::Synced
                && self.state.file_system != FileSystem::Memory,
            doubts_expired: keyspace.doubts_expired.load(Relaxed),
            is_guest: false,
            host_changes: 0,
            engine: Some(EngineStats {
                disk_bytes,
                sweep_lag: now.since(store.upkeep.first_expiry()).into(),
                pending_erasures: store.upkeep.pending_erasures(),
                clock_lag: keyspace.clock.lag().into(),
                ..keyspace.journal.stats()
            }),
        }))
    }

    fn health(&self) -> Reply<()> {
        let keyspace = &self.state.store.keyspace;
        let has_room = (self.state.check_presence())
            .and_then(|()| keyspace.reserve.admit())
            .and_then(|()| keyspace.queued_bytes.admit_new_key())
            .and_then(|()| keyspace.journal.check_stall());
        let usage = Usage { open_claims: 0, ..keyspace.journal.lock().usage().total };
        ready(has_room.and_then(|()| keyspace.cap.admit(usage, || "the store".into())))
    }

    fn close(&self) -> Reply<()> {
        self.on_worker(Worker::Maintenance, EngineState::close)
    }

    fn encrypts(&self) -> bool {
        self.state.store.keyspace.encrypts.load(Relaxed)
    }

    fn backup(&self, destination: &Path) -> Reply<u64> {
        let copied = Self::backup(self, OsDirectory::new(destination), Arc::new(|_, _| {}));
        Box::pin(async { Ok(copied.await?.records) })
    }

    fn tables(&self) -> Option<&dyn TableBackend> {
        Some(self)
    }
}
