//! The one commit of a closure's rows and its result, for `atomically` and `complete_with`.

use std::panic::resume_unwind;
use std::sync::{Arc, OnceLock};

use onceward_core::rules::Action;
use onceward_core::{
    Access, Blob, Caller, Ending, Error, RecordId, Reply, Result, Span, Swap, Swapped,
    TableBackend, TenantName,
};

use crate::base::reentry::in_closure;
use crate::state::store::StoreState;
use crate::tables::thread::IfDropped;
use crate::tables::transaction::{Transaction, Values};

/// The key that a commit stores its result under.
pub(super) trait CommitKey {
    const IF_DROPPED: IfDropped;

    fn store(&self) -> &Arc<StoreState>;

    fn id(&self) -> &RecordId;

    /// Whether the closure should run. It is asked once the tenant's tables are held.
    fn is_current(&self, _tables: &dyn TableBackend) -> Result<bool> {
        Ok(true)
    }

    /// The swap that stores the result, unless that is refused.
    fn swap(&mut self, result: &[u8], action: fn(Blob, Span) -> Action) -> Result<Swap>;
}

pub(super) struct Commit<K, F> {
    pub(super) key: K,
    /// `None` once it has run.
    pub(super) closure: Option<F>,
}

/// A commit that has had its turn at the tables, and whose write is on its way.
pub(super) struct Started<K, F, R, E> {
    commit: Commit<K, F>,
    ran: Option<std::thread::Result<Result<R, E>>>,
    reply: Reply<Option<Swapped>>,
}

/// What came of a commit that the store did not fail.
pub(super) enum Committed<R, E> {
    /// The closure returned this, and its rows were written if the swap was applied.
    Ran(R, Swapped),
    /// The closure failed, and nothing was written.
    Failed(E),
    /// The closure did not run, because the key had changed.
    Skipped,
}

impl<K: CommitKey, F> Commit<K, F> {
    /// Runs the closure on this thread, and submits its writes.
    pub(super) fn start<R: AsRef<[u8]>, E: From<Error>>(
        mut self,
        caller: Caller,
    ) -> Result<Started<K, F, R, E>>
    where
        F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
    {
        let (store, tenant) = (self.key.store().clone(), TenantName::new(self.key.id().tenant())?);
        let (backend, mut ran) = (store.tables()?, Ok(None));
        let reply = backend.transact(&tenant, Access::Write, caller, &mut |tables| {
            let is_current = self.key.is_current(backend).map_err(|error| ran = Err(error));
            let Some(closure) = self.closure.take_if(|_| is_current == Ok(true)) else {
                return Ending::Discard;
            };
            let (values, mut swap) =
                (Values { encryption: &store.encryption, tenant: &tenant }, None);
            ran = Ok(Some(in_closure(|| {
                let mut transaction = Transaction {
                    tables,
                    values,
                    action: Action::Complete,
                    failure: OnceLock::new(),
                };
                let value = closure(&mut transaction)?;
                transaction.failure.take().map_or(Ok(()), Err)?;
                swap = Some(self.key.swap(value.as_ref(), transaction.action)?);
                Ok(value)
            })));
            let Some(mut swap) = swap else { return Ending::Discard };
            store.encryption.encrypt(&mut swap.write);
            Ending::CommitWith(swap.into())
        });
        Ok(Started { commit: self, ran: ran?, reply })
    }

    /// The same on one of the store's threads, for a caller that must not block.
    pub(super) async fn start_elsewhere<R, E>(self) -> Result<Started<K, F, R, E>>
    where
        K: Send + 'static,
        F: FnOnce(&mut Transaction<'_>) -> Result<R, E> + Send + 'static,
        R: AsRef<[u8]> + Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let (store, tenant) = (self.key.store().clone(), TenantName::new(self.key.id().tenant())?);
        let start = move || self.start(Caller::Async);
        store.on_table_thread(&tenant, (Access::Write, K::IF_DROPPED), Caller::Async, start).await?
    }
}

impl<K, F, R, E> Started<K, F, R, E> {
    /// Waits until the closure's writes are durable, or after its error the rows that it read, of
    /// which that error may tell. A panic of the closure goes on from here.
    pub(super) async fn finish(self) -> Result<(Commit<K, F>, Committed<R, E>)> {
        let reply = self.reply.await;
        let ran = self.ran.map(|ran| ran.unwrap_or_else(|panic| resume_unwind(panic)));
        let committed = match (ran, reply?) {
            (Some(Ok(value)), Some(swapped)) => Committed::Ran(value, swapped),
            (Some(Err(error)), _) => Committed::Failed(error),
            _ => Committed::Skipped,
        };
        Ok((self.commit, committed))
    }
}
