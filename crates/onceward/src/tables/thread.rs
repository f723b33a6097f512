//! Where work on the tables runs.

use futures_channel::oneshot;
use onceward_core::Uncertain;
use onceward_core::{Access, Caller, Error, ErrorKind, Job, Result, TableBackend, TenantName};

use crate::state::store::StoreState;
use crate::tables::cancelled::JobTracker;

/// What becomes of work that waits for its turn when its caller stops waiting. Either way the queue
/// is bounded: by the callers who still wait, or by the open claims.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfDropped {
    Cancel,
    /// It ends a claim, which would otherwise be in doubt.
    Run,
}

struct CancelOnDrop(Option<Job>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|cancel| cancel());
    }
}

impl StoreState {
    pub(crate) fn tables(&self) -> Result<&dyn TableBackend> {
        self.refuse_fork()?;
        let unsupported =
            || Error::new(ErrorKind::Unsupported, "only an embedded store has tables");
        self.backend.tables().ok_or_else(unsupported)
    }

    /// Runs `work`, which may block, on this thread if the caller allows it and else on another.
    pub(crate) async fn on_table_thread<T: Send + 'static>(
        &self,
        tenant: &TenantName,
        (access, if_dropped): (Access, IfDropped),
        caller: Caller,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        if caller == Caller::Blocking {
            return Ok(work());
        }
        let (tracker, (sender, receiver)) = (JobTracker::default(), oneshot::channel());
        let job_tracker = tracker.clone();
        let job = move || {
            drop(sender.send(work()));
            drop(job_tracker);
        };
        let cancel = self.tables()?.offload(tenant, access, Box::new(job));
        let _cancels = CancelOnDrop(cancel.filter(|_| if_dropped == IfDropped::Cancel));
        match onceward_core::callback::with_contained_waker(receiver).await {
            Ok(value) => Ok(value),
            Err(_dropped) => {
                let failed = Error::new(ErrorKind::Io, "the store's table thread failed");
                let stopped = self.backend.health().await.err().filter(Error::store_stopped);
                Err(stopped.unwrap_or(failed).uncertain())
            }
        }
    }
}
