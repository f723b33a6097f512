//! Threads for work that must stay off callers' executors.

use crossbeam_channel::{Receiver, Sender};
use onceward_core::{Error, ErrorKind, Job, Result, callback};
use parking_lot::Mutex;

use super::config::Threads;
use super::fault::{broken, catch_panic};

const WORKERS_PER_KIND: usize = 4;
const WORKERS: usize = 3 * WORKERS_PER_KIND + 2;

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work).map(drop);
    spawned.map_err(|error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")))
}

/// Which worker runs a job. One worker's jobs run in order, and slow kinds do not hold up others.
/// The number is any hash of the key or the tenant.
#[derive(Clone, Copy)]
pub(crate) enum Worker {
    /// Calls that must read the disk or wait for room in the journal.
    Keys(usize),
    TableReads(usize),
    /// Callers' closures.
    TableWrites(usize),
    /// Listings, sweeps and closing.
    Maintenance,
    /// Backups and verification.
    Operator,
}

/// Each thread starts with its first job, and ends when this is dropped.
pub(crate) struct Workers {
    threads: Threads,
    queues: [Mutex<Option<Sender<Job>>>; WORKERS],
    /// The one queue of [`Threads::Manual`].
    manual: (Sender<Job>, Receiver<Job>),
}

impl Workers {
    pub(crate) fn new(threads: Threads) -> Self {
        Self { threads, queues: Default::default(), manual: crossbeam_channel::unbounded() }
    }

    /// Whether this call is to do its own waiting work. A waker or a recorder never is, because the
    /// work could wait for the thread that called it.
    #[inline]
    pub(crate) fn run_on_callers(&self) -> bool {
        self.threads == Threads::Callers && !callback::is_running()
    }

    pub(crate) fn send(&self, worker: Worker, job: Job) -> Result<()> {
        if self.run_on_callers() && !matches!(worker, Worker::Keys(_)) {
            drop(catch_panic(job));
            return Ok(());
        }
        let gone = |_| broken("a worker outlives its queue");
        if self.threads == Threads::Manual {
            return self.manual.0.send(job).map_err(gone);
        }
        let index = match worker {
            Worker::Keys(hash) => hash % WORKERS_PER_KIND,
            Worker::TableReads(hash) => WORKERS_PER_KIND + hash % WORKERS_PER_KIND,
            Worker::TableWrites(hash) => 2 * WORKERS_PER_KIND + hash % WORKERS_PER_KIND,
            Worker::Maintenance => WORKERS - 2,
            Worker::Operator => WORKERS - 1,
        };
        match &mut *self.queues[index].lock() {
            Some(queue) => queue.send(job),
            unstarted => {
                let (queue, jobs) = crossbeam_channel::unbounded::<Job>();
                // Jobs report their own panics. This catches those of callers' destructors.
                spawn("onceward-worker", move || {
                    jobs.iter().for_each(|job| drop(catch_panic(job)))
                })?;
                unstarted.insert(queue).send(job)
            }
        }
        .map_err(gone)
    }

    /// Runs the jobs of [`Threads::Manual`] on this thread.
    pub(crate) fn run_queued(&self) {
        self.manual.1.try_iter().for_each(|job| job());
    }

    /// Returns once every call on a key that is queued now has run.
    pub(crate) fn finish_key_calls(&self) {
        self.run_queued();
        let (running, all_done) = crossbeam_channel::bounded::<()>(0);
        for queue in &self.queues[..WORKERS_PER_KIND] {
            let running = running.clone();
            let _ = queue.lock().as_ref().map(|queue| queue.send(Box::new(move || drop(running))));
        }
        drop(running);
        let _ = all_done.recv();
    }
}
