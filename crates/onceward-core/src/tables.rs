use std::ops::Bound;

use serde::{Deserialize, Serialize};

use crate::{Caller, RecordId, Reply, Result, Seen, Swap, Swapped, TenantName};

/// A key and its value.
pub type Row = (Vec<u8>, Vec<u8>);

/// The start and the end of a range of keys.
pub type KeyBounds = (Bound<Vec<u8>>, Bound<Vec<u8>>);

/// Work to run on one of a backend's threads.
pub type Job = Box<dyn FnOnce() + Send>;

/// Callers' own byte tables, written atomically with a record.
pub trait TableBackend: Send + Sync {
    /// Runs `body` on this thread, which it may block. Writing bodies of a tenant run one at a
    /// time. The reply resolves once all that `body` read and wrote is durable, with the fate of
    /// the swap if there was one.
    fn transact(
        &self,
        tenant: &TenantName,
        access: Access,
        caller: Caller,
        body: &mut dyn FnMut(&mut dyn Transaction) -> Ending,
    ) -> Reply<Option<Swapped>>;

    /// Reads a key from inside a `body`. What it shows may not be durable, so tell it to no caller.
    fn peek(&self, id: &RecordId) -> Result<Seen>;

    /// Runs `job` on a thread where it may call [`transact`](Self::transact). A job that cannot
    /// start is dropped. If it has to wait, this returns a call that drops it unless it has started.
    fn offload(&self, tenant: &TenantName, access: Access, job: Job) -> Option<Job>;
}

/// Whether a transaction may write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It makes one read, and waits for no writer.
    Read,
    /// It has the tenant's tables to itself.
    Write,
}

/// What to do with a transaction's writes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Ending {
    /// Drop them.
    Discard,
    /// Commit them.
    Commit,
    /// Commit them with this swap, or not at all.
    CommitWith(Box<Swap>),
}

/// One tenant's tables, with the transaction's own writes on top.
pub trait Transaction {
    /// Reads a value.
    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>>;
    /// Reads the first `limit` rows within `bounds`, in key order.
    fn range(&self, table: &str, bounds: KeyBounds, limit: usize) -> Result<Vec<Row>>;
    /// Sets a value, or removes it.
    fn set(&mut self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<()>;
    /// Removes as many rows of any table as fit in one transaction, and counts them.
    fn clear_some(&mut self) -> Result<u64>;
}
