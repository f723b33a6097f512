//! The engine's threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use onceward_core::{Error, ErrorKind, Job, Result};
use parking_lot::Mutex;

use crate::config::{Durability, Threads};
use crate::engine::Core;
use crate::fault::worker_panicked;
use crate::shard::KeyHash;

/// How long the journal must be idle before its last group is sealed.
const SEAL_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// A quiet store archives this often; a busy one whenever a quarter of the ring is used.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
const LANES_PER_KIND: usize = 4;
/// Far above any number of live callers. Only cancelled calls behind a stalled disk pile up so.
const QUEUED_CALLS_MAX: usize = 100_000;

pub(crate) fn start(core: &Arc<Core>, poked: Receiver<()>) -> Result<()> {
    run(core, "onceward-writer", |core| {
        core.journal.run_writer();
        Ok(())
    })?;
    run(core, "onceward-syncer", sync_and_seal)?;
    run(core, "onceward-archive", move |core| maintain(core, &poked))
}

/// Runs `work` on a new thread, and stops the store if it ends badly.
fn run(
    core: &Arc<Core>,
    name: &str,
    work: impl FnOnce(&Core) -> Result<()> + Send + 'static,
) -> Result<()> {
    let core = core.clone();
    spawn(name, move || {
        if let Err(error) = catch_unwind(AssertUnwindSafe(|| work(&core)))
            .unwrap_or_else(|panic| Err(crate::fault::panicked(&*panic)))
        {
            core.journal.stop(error);
        }
    })
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    spawned
        .map(drop)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")))
}

fn sync_and_seal(core: &Core) -> Result<()> {
    use event_listener::Listener;
    let interval = match core.config.durability {
        Durability::Synced => SEAL_INTERVAL,
        Durability::Relaxed(interval) => interval,
    };
    loop {
        let (stopped, groups) = (core.journal.listen_for_stop(), core.journal.stats().groups);
        core.journal.check()?;
        stopped.wait_timeout(interval);
        if core.config.durability != Durability::Synced {
            core.journal.sync()?;
        }
        if core.journal.stats().groups == groups {
            core.journal.seal();
        }
    }
}

fn maintain(core: &Core, poked: &Receiver<()>) -> Result<()> {
    let (mut last_checkpoint, mut next_sweep) = (Instant::now(), Instant::now() + SWEEP_INTERVAL);
    loop {
        let sweep_due = Instant::now() >= next_sweep;
        let sweep_wanted =
            sweep_due && core.config.background_sweep && core.has_expired_blocks(core.now());
        let mut checkpointer = core.checkpointer.lock();
        core.journal.check()?;
        let overdue =
            last_checkpoint.elapsed() >= CHECKPOINT_INTERVAL && core.journal.has_backlog();
        let mut more_to_sweep = false;
        if sweep_wanted || overdue || core.journal.wants_checkpoint() {
            let now = core.now();
            core.checkpoint(&mut checkpointer, core.background_sweep())?;
            last_checkpoint = Instant::now();
            more_to_sweep = sweep_wanted && core.has_expired_blocks(now);
        }
        if sweep_due {
            core.refill_reserve(&checkpointer.meta)?;
            drop(checkpointer);
            core.end_lapsed_claims()?;
            next_sweep =
                Instant::now() + if more_to_sweep { Duration::ZERO } else { SWEEP_INTERVAL };
        } else {
            drop(checkpointer);
        }
        let _ = poked.recv_deadline(next_sweep);
    }
}

/// Which queue a job joins. Jobs of one lane run in order, and slow kinds do not hold up others.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    /// Calls that must read the archive or wait for room in the journal.
    Key(KeyHash),
    /// Callers' closures, by tenant.
    Tables(KeyHash),
    /// Scans, sweeps and closing.
    Chores,
    /// Backups and verification.
    Inspection,
}

/// Threads for work that must stay off executors. Each starts with its first job.
pub(crate) struct Lanes {
    threads: Threads,
    lanes: [Mutex<Option<Sender<Job>>>; 2 * LANES_PER_KIND + 2],
    pub(crate) deferred_bytes: std::sync::atomic::AtomicU64,
    queued: (Sender<Job>, Receiver<Job>),
}

impl Lanes {
    pub(crate) fn new(threads: Threads) -> Self {
        Self {
            threads,
            lanes: Default::default(),
            deferred_bytes: 0.into(),
            queued: crossbeam_channel::unbounded(),
        }
    }

    pub(crate) fn send(&self, lane: Lane, job: Job) -> Result<()> {
        if self.threads == Threads::Manual {
            return self.queued.0.send(job).map_err(|_| worker_panicked());
        }
        let index = match lane {
            Lane::Key(hash) => hash.pick(LANES_PER_KIND),
            Lane::Tables(hash) => LANES_PER_KIND + hash.pick(LANES_PER_KIND),
            Lane::Chores => 2 * LANES_PER_KIND,
            Lane::Inspection => 2 * LANES_PER_KIND + 1,
        };
        let mut sender = self.lanes[index].lock();
        let sender = match &mut *sender {
            Some(sender) => sender,
            unstarted => {
                let (sender, jobs) = crossbeam_channel::unbounded::<Job>();
                // A job that panics drops its reply channel, which its caller sees as an error.
                spawn("onceward-worker", move || {
                    jobs.iter().for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))))
                })?;
                unstarted.insert(sender)
            }
        };
        sender.send(job).map_err(|_| worker_panicked())
    }

    /// Refuses new work for a key whose lane is hopelessly behind.
    pub(crate) fn admit(&self, hash: KeyHash) -> Result<()> {
        let lane = self.lanes[hash.pick(LANES_PER_KIND)].lock();
        if lane.as_ref().is_some_and(|lane| lane.len() >= QUEUED_CALLS_MAX) {
            let message = format!("over {QUEUED_CALLS_MAX} calls are waiting for the disk");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }

    pub(crate) fn run_queued(&self) {
        self.queued.1.try_iter().for_each(|job| job());
    }
}
