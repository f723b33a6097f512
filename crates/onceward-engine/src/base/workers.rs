//! Threads for work that must stay off callers' executors.

use crossbeam_channel::{Receiver, Sender};
use onceward_core::{Access, Job, Result, TenantName, callback};

use super::config::Threads;
use super::fault::catch_panic;
use super::pool::Pool;

const KEY_WORKERS_PER_KIND: usize = 4;
/// So many tenants can be in a slow closure, or in a slow read, before another has to wait.
const TABLE_THREADS_MAX: usize = 64;

/// Which worker runs a job. One worker's jobs run in order, and slow kinds do not hold up others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Worker {
    /// Calls that must read the disk, such as replays.
    Lookups(usize),
    /// Writes that must wait for room.
    Writes(usize),
    /// Listings, sweeps and closing.
    Maintenance,
    /// Backups and verification.
    Operator,
}

impl Worker {
    pub(crate) fn for_lookups(hash: usize) -> Self {
        Self::Lookups(hash % KEY_WORKERS_PER_KIND)
    }

    pub(crate) fn for_writes(hash: usize) -> Self {
        Self::Writes(hash % KEY_WORKERS_PER_KIND)
    }

    fn serves_keys(self) -> bool {
        matches!(self, Self::Lookups(_) | Self::Writes(_))
    }
}

pub(crate) struct Workers {
    threads: Threads,
    own: Pool<Worker>,
    table_reads: Pool<TenantName>,
    table_writes: Pool<TenantName>,
    /// The one queue of [`Threads::Manual`].
    manual: (Sender<Job>, Receiver<Job>),
}

impl Workers {
    pub(crate) fn new(threads: Threads) -> Self {
        Self {
            threads,
            own: Pool::new(usize::MAX),
            table_reads: Pool::new(TABLE_THREADS_MAX),
            table_writes: Pool::new(TABLE_THREADS_MAX),
            manual: crossbeam_channel::unbounded(),
        }
    }

    /// Whether this call is to do its own waiting work. A waker or a recorder never is, because the
    /// work could wait for the thread that called it.
    #[inline]
    pub(crate) fn run_on_callers(&self) -> bool {
        self.threads == Threads::Callers && !callback::is_running()
    }

    /// Gives the job back if it is for a thread of the pools.
    fn run_without_threads(&self, job: Job, may_run_here: bool) -> Option<Job> {
        if may_run_here && self.run_on_callers() {
            drop(catch_panic(job));
        } else if self.threads == Threads::Manual {
            drop(self.manual.0.send(job));
        } else {
            return Some(job);
        }
        None
    }

    pub(crate) fn send(&self, worker: Worker, job: Job) -> Result<()> {
        let job = self.run_without_threads(job, !worker.serves_keys());
        job.map_or(Ok(()), |job| self.own.send(worker, job).map(drop))
    }

    /// Returns a call that takes the job back, if it waits. A job that cannot start is dropped.
    pub(crate) fn send_to_tables(
        &self,
        tenant: &TenantName,
        access: Access,
        job: Job,
    ) -> Option<Job> {
        let pool = if access == Access::Write { &self.table_writes } else { &self.table_reads };
        Some(Box::new(pool.send(tenant.clone(), self.run_without_threads(job, true)?).ok()?))
    }

    /// Runs the jobs of [`Threads::Manual`] on this thread.
    pub(crate) fn run_queued(&self) {
        self.manual.1.try_iter().for_each(|job| job());
    }

    /// Returns once every call on a key that is queued now has run.
    pub(crate) fn finish_key_calls(&self) {
        self.run_queued();
        let (running, all_done) = crossbeam_channel::bounded::<()>(0);
        for worker in self.own.active().into_iter().filter(|worker| worker.serves_keys()) {
            let running = running.clone();
            let _ = self.own.send(worker, Box::new(move || drop(running)));
        }
        drop(running);
        let _ = all_done.recv();
    }
}
