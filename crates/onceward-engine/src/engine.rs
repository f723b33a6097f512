use std::sync::Arc;

use crossbeam_utils::CachePadded;
use onceward_core::{Clock, Error, Result, Span, Timestamp};

use crate::archive::Archive;
use crate::catalog::Catalog;
use crate::checkpoint::Checkpointer;
use crate::config::{Config, Threads};
use crate::fault::closed;
use crate::fs::{Directory, Lock};
use crate::journal::{Journal, STOPPING};
use crate::ledger::Ledger;
use crate::recovery;
use crate::shard::Shards;
use crate::sweep::Sweep;
use crate::sync::{Mutex, RwLock};
use crate::tables::Overlay;
use crate::workers::{self, Lanes};

/// An open store. Dropping it closes it.
pub struct Engine(pub(crate) Arc<Core>);

/// What the handle and the threads share.
///
/// Locks are taken in this order: a table turn, the checkpointer, a shard, the catalog or the
/// ledger, the overlay, the journal.
pub(crate) struct Core {
    pub(crate) config: Config,
    pub(crate) shards: Shards,
    pub(crate) journal: Arc<Journal>,
    pub(crate) archive: Archive,
    pub(crate) catalog: RwLock<Catalog>,
    pub(crate) ledger: CachePadded<Mutex<Ledger>>,
    pub(crate) overlay: RwLock<Overlay>,
    pub(crate) table_turns: [Mutex<()>; 32],
    pub(crate) checkpointer: Mutex<Checkpointer>,
    pub(crate) clock: StoreClock,
    pub(crate) lanes: Lanes,
    /// Last, so that it is dropped last.
    pub(crate) directory_lock: parking_lot::Mutex<Option<Lock>>,
}

/// Reads the wall clock once, at opening, so that its later steps expire nothing.
pub(crate) struct StoreClock {
    pub(crate) source: Arc<dyn Clock>,
    opened_at: Timestamp,
    opened_elapsed: Span,
}

impl StoreClock {
    pub(crate) fn new(source: Arc<dyn Clock>, not_before: Timestamp) -> Self {
        Self { opened_elapsed: source.elapsed(), opened_at: source.wall().max(not_before), source }
    }
}

/// A piece of background work, for an engine with [`Threads::Manual`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Write and sync the open group.
    Flush,
    /// Sync what relaxed mode has written, and seal the last group.
    Seal,
    /// Commit a checkpoint.
    Checkpoint,
    /// End lapsed claims, and commit a checkpoint that also sweeps.
    Sweep,
    /// Run the calls that wait for a worker.
    Deferred,
}

impl Engine {
    /// Opens the store in `directory`, and recovers it.
    pub fn open(directory: &dyn Directory, config: Config) -> Result<Self> {
        let (poke, poked) = crossbeam_channel::bounded(1);
        let engine = Self(Arc::new(recovery::open(directory, config, poke)?));
        if engine.0.config.threads == Threads::Own {
            workers::start(&engine.0, poked)?;
        }
        Ok(engine)
    }

    /// Does one piece of background work on this thread.
    pub fn step(&self, step: Step) -> Result<()> {
        let core = &self.0;
        let checkpoint = |sweep| core.checkpoint(&mut core.checkpointer.lock(), sweep).map(drop);
        match step {
            Step::Flush => core.journal.drain(),
            Step::Seal => core.journal.sync().map(|()| core.journal.seal()),
            Step::Checkpoint => checkpoint(Sweep::Skip),
            Step::Sweep => core.end_lapsed_claims().and_then(|()| checkpoint(Sweep::OneStep)),
            Step::Deferred => {
                core.lanes.run_queued();
                Ok(())
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Nothing acknowledged depends on it: the next opening recovers either way.
        let core = self.0.clone();
        let close = move || drop(core.close());
        // A waker may drop the last handle, and closing would then wait for its own thread.
        if STOPPING.get() { drop(std::thread::Builder::new().spawn(close)) } else { close() }
    }
}

impl Core {
    pub(crate) fn now(&self) -> Timestamp {
        let clock = &self.clock;
        let open_for =
            clock.source.elapsed().as_micros().saturating_sub(clock.opened_elapsed.as_micros());
        clock.opened_at + Span::from_micros(open_for)
    }

    /// A row that fails its checksum concerns one key. A fault of redb or the disk stops the store.
    pub(crate) fn archive_failed(&self, error: Error) -> Error {
        if self.archive.storage().check().is_ok() { error } else { self.journal.stop(error) }
    }

    /// Joins no thread, because it may run on one of them. Once it returns, none touches a file.
    pub(crate) fn close(&self) -> Result<()> {
        let mut directory_lock = self.directory_lock.lock();
        if directory_lock.is_none() {
            return Ok(());
        }
        while self.config.threads == Threads::Own
            && self.shards.each().any(|shard| !shard.deferred.is_empty())
        {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        // Without a checkpoint first: a full or damaged archive must not keep this from the disk.
        let synced = self.journal.drain().and_then(|()| self.journal.sync());
        self.journal.seal();
        let archived = synced.and_then(|()| self.checkpoint_all());
        self.journal.stop(closed());
        self.journal.quiesce();
        let _no_checkpoint_runs = self.checkpointer.lock();
        self.archive.close();
        *directory_lock = None;
        archived
    }
}
