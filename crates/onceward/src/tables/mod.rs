//! The caller's own byte tables, committed together with a result.

mod cancelled;
mod complete_with;
mod import;
mod range;
mod table;
mod transaction;

use cancelled::JobTracker;
pub(crate) use cancelled::outlast_cancelled_jobs;
pub use complete_with::CompleteWithOp;
pub(crate) use complete_with::{refuse_reentry, run_closure};
use futures_channel::oneshot;
pub use import::StoredRow;
use onceward_core::{
    Access, Caller, Error, ErrorKind, Result, TableBackend, TenantName, Uncertain,
};
pub use range::KeyRange;
pub use table::Table;
pub use transaction::Transaction;

use crate::Store;

impl Store {
    pub(crate) fn tables(&self) -> Result<&dyn TableBackend> {
        self.0.refuse_fork()?;
        let unsupported =
            || Error::new(ErrorKind::Unsupported, "only an embedded store has tables");
        self.0.backend.tables().ok_or_else(unsupported)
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
                let stopped = self.0.backend.health().await.err().filter(Error::store_stopped);
                Err(stopped.unwrap_or(failed).uncertain())
            }
        }
    }
}
