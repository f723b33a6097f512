//! Queues of jobs, and threads that start when a queue has work and end when idle.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::{Error, ErrorKind, Job, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::fault::catch_panic;

const IDLE_TIME_MAX: Duration = Duration::from_secs(10);

/// Starts a thread that nobody joins.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work).map(drop);
    spawned.map_err(|error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")))
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct JobNumber(u64);

/// The jobs of one queue run in order, one at a time. Queues take turns at the threads.
pub struct Pool<Q> {
    shared: Arc<Shared<Q>>,
    threads_max: usize,
}

struct Shared<Q> {
    state: Mutex<State<Q>>,
    work: Condvar,
}

struct State<Q> {
    /// A queue is here while it is in `ready`, or one of its jobs runs.
    queues: HashMap<Q, BTreeMap<JobNumber, Job>>,
    ready: VecDeque<Q>,
    last_job: JobNumber,
    threads: usize,
    busy_threads: usize,
    is_dropped: bool,
}

impl<Q: Clone + Eq + Hash + Send + 'static> Pool<Q> {
    /// It has no thread until it gets a job.
    pub fn new(threads_max: usize) -> Self {
        let state = State {
            queues: HashMap::new(),
            ready: VecDeque::new(),
            last_job: JobNumber::default(),
            threads: 0,
            busy_threads: 0,
            is_dropped: false,
        };
        Self { shared: Arc::new(Shared { state: state.into(), work: Condvar::new() }), threads_max }
    }

    /// Returns a call that takes the job back, unless it has started by then.
    pub fn send(&self, queue: Q, job: Job) -> Result<impl FnOnce() + Send + use<Q>> {
        let mut state = self.shared.state.lock();
        let is_new = !state.queues.contains_key(&queue);
        if is_new {
            let lacks_thread = state.ready.len() >= state.threads - state.busy_threads;
            if lacks_thread && state.threads < self.threads_max {
                let shared = self.shared.clone();
                match spawn("onceward-worker", move || shared.run()) {
                    Ok(()) => state.threads += 1,
                    Err(error) if state.threads == 0 => return Err(error),
                    Err(_) => {}
                }
            }
            state.ready.push_back(queue.clone());
        }
        state.last_job.0 += 1;
        let (number, shared) = (state.last_job, self.shared.clone());
        state.queues.entry(queue.clone()).or_default().insert(number, job);
        drop(state);
        if is_new {
            self.shared.work.notify_one();
        }
        Ok(move || {
            let job = shared.state.lock().queues.get_mut(&queue).map(|it| it.remove(&number));
            drop(job);
        })
    }

    /// The queues that have work.
    pub(crate) fn active(&self) -> Vec<Q> {
        self.shared.state.lock().queues.keys().cloned().collect()
    }
}

impl<Q: Eq + Hash> Shared<Q> {
    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            let Some(queue) = state.ready.pop_front() else {
                let is_over =
                    state.is_dropped || self.work.wait_for(&mut state, IDLE_TIME_MAX).timed_out();
                if is_over && state.ready.is_empty() {
                    return state.threads -= 1;
                }
                continue;
            };
            if let Some((_, job)) = state.queues.get_mut(&queue).and_then(BTreeMap::pop_first) {
                state.busy_threads += 1;
                // Jobs report their own panics. This catches those of callers' destructors.
                MutexGuard::unlocked(&mut state, || drop(catch_panic(job)));
                state.busy_threads -= 1;
            }
            if state.queues.get(&queue).is_some_and(|jobs| !jobs.is_empty()) {
                state.ready.push_back(queue);
            } else {
                state.queues.remove(&queue);
            }
        }
    }
}

impl<Q> Drop for Pool<Q> {
    fn drop(&mut self) {
        self.shared.state.lock().is_dropped = true;
        self.shared.work.notify_all();
    }
}
