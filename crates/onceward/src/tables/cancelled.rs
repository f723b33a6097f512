//! Work on the tables whose caller has stopped waiting for it.
//!
//! Such work keeps its store open after the last handle is dropped, and nothing is left that the
//! program could wait for. So opening a store waits for it instead.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use onceward_core::{ErrorKind, Result};

/// Bounds the wait for a closure that hangs.
const WAIT_MAX: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// In the whole process, because two paths can name one directory.
static CANCELLED_JOBS: AtomicUsize = AtomicUsize::new(0);

/// Opens a store, and tries again for as long as a cancelled job may be what holds its directory.
pub(crate) fn outlast_cancelled_jobs<T>(open: impl Fn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        let may_pass = CANCELLED_JOBS.load(SeqCst) > 0 && began.elapsed() < WAIT_MAX;
        match open() {
            Err(error) if may_pass && error.kind() == ErrorKind::Locked => {}
            opened => return opened,
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// A job's caller holds one and the job holds a clone. The job counts as cancelled from the drop
/// of the first until the drop of the second.
#[derive(Clone, Default)]
pub(super) struct JobTracker(Arc<OnceLock<Counted>>);

struct Counted;

impl Drop for JobTracker {
    fn drop(&mut self) {
        self.0.get_or_init(|| {
            CANCELLED_JOBS.fetch_add(1, SeqCst);
            Counted
        });
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        CANCELLED_JOBS.fetch_sub(1, SeqCst);
    }
}
