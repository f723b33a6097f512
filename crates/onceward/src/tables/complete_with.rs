use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::OnceLock;

use onceward_core::rules::Action;
use onceward_core::{
    Access, Blob, Caller, Ending, Error, ErrorKind, Reply, Result, Span, Swapped, TenantName,
};

use super::transaction::{Transaction, Values};
use crate::op::block_on;
use crate::{Claim, Store};

thread_local! {
    static IN_CLOSURE: Cell<bool> = const { Cell::new(false) };
}

/// Refuses a call that could wait for itself. A closure holds its tenant's tables, and a callback
/// may be on the thread that would have to answer.
pub(crate) fn refuse_reentry(caller: Caller) -> Result<()> {
    let message = if IN_CLOSURE.get() {
        "the store was called from inside a complete_with closure; use its transaction"
    } else if caller == Caller::Blocking && onceward_core::callback::is_running() {
        "a blocking call was made inside a waker, recorder or subscriber that the store had called"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Reentrant, message))
}

/// Returns what came of a caller's closure, and the action that stores its result if it has one.
pub(crate) fn run_closure<R: AsRef<[u8]>, E: From<Error>>(
    tables: &mut dyn onceward_core::Transaction,
    tenant: &TenantName,
    closure: impl FnOnce(&mut Transaction<'_>) -> Result<R, E>,
    store: &Store,
    checked_result: impl FnOnce(&[u8]) -> Result<Blob>,
    ttl: Span,
) -> (std::thread::Result<Result<R, E>>, Option<Action>) {
    let (values, mut action) = (Values { encryption: &store.0.encryption, tenant }, None);
    IN_CLOSURE.set(true);
    let ran = catch_unwind(AssertUnwindSafe(|| {
        let mut transaction =
            Transaction { tables, values, action: Action::Complete, failure: OnceLock::new() };
        let value = closure(&mut transaction)?;
        transaction.failure.take().map_or(Ok(()), Err)?;
        let result = checked_result(value.as_ref())?;
        action = Some((transaction.action)(result, ttl));
        Ok(value)
    }));
    IN_CLOSURE.set(false);
    (ran, action)
}

impl Claim {
    /// Commits the closure's writes to the tenant's tables and its result in one step, so that the
    /// effect happens exactly once. It gives the result back.
    ///
    /// A tenant's closures run one at a time, and tenants share a few threads, so keep them short
    /// and free of network calls. Concurrent ones share a sync. With `.await` the closure runs on
    /// one of the store's threads, so it must own what it uses.
    ///
    /// To refuse for good, call [`Transaction::mark_failed`] and return the refusal as `Ok`.
    ///
    /// If the closure fails or panics, or the claim was lost, nothing is written and the claim is
    /// abandoned. A panic goes on in the caller. If all your effects are in the closure, it is safe
    /// to treat [`Outcome::Recovered`](crate::Outcome::Recovered) like a new claim.
    ///
    /// ```
    /// use onceward::{Fingerprint, Outcome, Store};
    ///
    /// let tenant = Store::in_memory()?.tenant("bank")?;
    /// if let Outcome::Claimed(claim) | Outcome::Recovered(claim) =
    ///     tenant.claim("open-alice", Fingerprint::of("100")).blocking()?
    /// {
    ///     claim
    ///         .complete_with(|tx| {
    ///             tx.put("accounts", "alice", "100")?;
    ///             Ok::<_, onceward::Error>("opened")
    ///         })
    ///         .blocking()?;
    /// }
    /// assert_eq!(tenant.table("accounts").get("alice").blocking()?, Some(b"100".to_vec()));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) on a shared backend, before the closure runs, and
    /// [`Reentrant`](ErrorKind::Reentrant) from any call to a store inside the closure.
    pub fn complete_with<F, R, E>(self, closure: F) -> CompleteWithOp<F>
    where
        F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
        R: AsRef<[u8]>,
        E: From<Error>,
    {
        CompleteWithOp { claim: self, closure }
    }
}

/// A [`Claim::complete_with`] that has not started.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct CompleteWithOp<F> {
    claim: Claim,
    closure: F,
}

/// A closure that has run, and the commit that is on its way.
struct Submitted<R, E> {
    claim: Claim,
    result: std::thread::Result<Result<R, E>>,
    reply: Reply<Option<Swapped>>,
}

impl<F, R, E> CompleteWithOp<F>
where
    F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
    R: AsRef<[u8]>,
    E: From<Error>,
{
    /// Runs the closure and the commit on this thread.
    pub fn blocking(self) -> Result<R, E> {
        refuse_reentry(Caller::Blocking)?;
        let tenant = self.tenant()?;
        block_on(self.submit(&tenant, Caller::Blocking)?.finish())
    }

    fn tenant(&self) -> Result<TenantName> {
        TenantName::new(self.claim.ownership().claimed.id.tenant())
    }

    fn submit(self, tenant: &TenantName, caller: Caller) -> Result<Submitted<R, E>> {
        let Self { claim, closure } = self;
        let (mut closure, mut result) = (Some(closure), None);
        let ownership = claim.ownership();
        let reply =
            ownership.store.tables()?.transact(tenant, Access::Write, caller, &mut |transaction| {
                let Some(closure) = closure.take() else { return Ending::Discard };
                let (store, checked) = (&ownership.store, |it: &[u8]| ownership.result(it));
                let (ran, action) =
                    run_closure(transaction, tenant, closure, store, checked, ownership.ttl());
                result = Some(ran);
                action.map_or(Ending::Discard, |it| {
                    Ending::CommitWith(ownership.last_swap(it).into())
                })
            });
        // The closure is skipped only when the store has stopped, which the reply reports.
        let result = result.unwrap_or_else(|| Ok(Err(ownership.lost().into())));
        Ok(Submitted { claim, result, reply })
    }
}

impl<R, E: From<Error>> Submitted<R, E> {
    async fn finish(self) -> Result<R, E> {
        // Also after an error of the closure's, which may tell of rows that are not durable yet.
        let reply = self.reply.await;
        match (self.result.unwrap_or_else(|panic| resume_unwind(panic)), reply) {
            (Ok(value), Ok(Some(swapped))) => {
                Ok(self.claim.ownership().ended(swapped).map(|()| value)?)
            }
            (Ok(_), Ok(None)) => Err(self.claim.ownership().lost().into()),
            (Err(error), Ok(_)) => Err(error),
            (_, Err(error)) => Err(error.into()),
        }
    }
}

impl<F, R, E> IntoFuture for CompleteWithOp<F>
where
    F: FnOnce(&mut Transaction<'_>) -> Result<R, E> + Send + 'static,
    R: AsRef<[u8]> + Send + 'static,
    E: From<Error> + Send + 'static,
{
    type Output = Result<R, E>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<R, E>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            refuse_reentry(Caller::Async)?;
            let (store, tenant) = (self.claim.ownership().store.clone(), self.tenant()?);
            let name = tenant.clone();
            let submit = move || self.submit(&name, Caller::Async);
            let submitted =
                store.on_table_thread(&tenant, Access::Write, Caller::Async, submit).await??;
            submitted.finish().await
        })
    }
}

impl<F> fmt::Debug for CompleteWithOp<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompleteWithOp").field("claim", &self.claim).finish_non_exhaustive()
    }
}
