//! The caller's own byte tables, committed together with a result.

mod complete_with;
mod range;
mod table;
mod transaction;

pub use complete_with::CompleteWithOp;
pub(crate) use complete_with::refuse_reentry;
use futures_channel::oneshot;
use onceward_core::{
    Access, Caller, Error, ErrorKind, Result, TableBackend, TenantName, Uncertain,
};
pub use range::KeyRange;
pub use table::Table;
pub use transaction::Transaction;

use crate::Store;

impl Store {
    pub(crate) fn tables(&self) -> Result<&dyn TableBackend> {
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
        let (sender, receiver) = oneshot::channel();
        self.tables()?.offload(tenant, access, Box::new(move || drop(sender.send(work()))));
        receiver
            .await
            .map_err(|_| Error::new(ErrorKind::Io, "the store's table thread failed").uncertain())
    }
}
