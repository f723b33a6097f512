//! Where work on the tables runs.

use futures_channel::oneshot;
use onceward_core::Uncertain;
use onceward_core::{Access, Caller, Error, ErrorKind, Result, TableBackend, TenantName};

use crate::state::store::StoreState;
use crate::tables::cancelled::JobTracker;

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
        access: Access,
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
        self.tables()?.offload(tenant, access, Box::new(job));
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
