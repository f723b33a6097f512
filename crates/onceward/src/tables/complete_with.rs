//! Completing a claim together with writes to the tables.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use futures_lite::future::yield_now;
use onceward_core::rules::Action;
use onceward_core::{Blob, Caller, Error, RecordId, Result, Span, Swap};

use crate::base::executor::{block_on, is_yield_due};
use crate::base::reentry::refuse_reentry;
use crate::claim::guard::Claim;
use crate::state::store::StoreState;
use crate::tables::commit::{Commit, CommitKey, Committed, Started};
use crate::tables::thread::IfDropped;
use crate::tables::transaction::Transaction;

impl Claim {
    /// Commits the closure's writes to the tenant's tables and its result in one step, so that the
    /// effect happens exactly once. It gives the result back.
    ///
    /// A tenant's closures run one at a time, so keep them short and free of network calls.
    /// Concurrent ones share a sync. With `.await` the closure runs on
    /// one of the store's threads, so it must own what it uses.
    ///
    /// To refuse for good, call [`Transaction::mark_failed`] and return the refusal as `Ok`.
    ///
    /// If the closure fails or panics, or the claim was lost, nothing is written and the key is
    /// in doubt. A panic goes on in the caller. If all your effects are in the closure, it is safe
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
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a shared backend, before the closure runs, and
    /// [`Reentrant`](crate::ErrorKind::Reentrant) from any call to a store inside the closure.
    pub fn complete_with<F, R, E>(self, closure: F) -> CompleteWithOp<F>
    where
        F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
        R: AsRef<[u8]>,
        E: From<Error>,
    {
        CompleteWithOp { commit: Commit { key: self, closure: Some(closure) } }
    }
}

/// A [`Claim::complete_with`] that has not started.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct CompleteWithOp<F> {
    commit: Commit<Claim, F>,
}

impl CommitKey for Claim {
    const IF_DROPPED: IfDropped = IfDropped::Run;

    fn store(&self) -> &Arc<StoreState> {
        &self.ownership().store
    }

    fn id(&self) -> &RecordId {
        &self.ownership().claimed.id
    }

    fn swap(&mut self, result: &[u8], action: fn(Blob, Span) -> Action) -> Result<Swap> {
        Ok(self.ownership().last_swap(self.result_action(result, action)?))
    }
}

async fn finish<F, R, E: From<Error>>(started: Started<Claim, F, R, E>) -> Result<R, E> {
    let (Commit { key: claim, .. }, committed) = started.finish().await?;
    match committed {
        Committed::Ran(value, swapped) => Ok(claim.ownership().ended(swapped).map(|()| value)?),
        Committed::Failed(error) => Err(error),
        Committed::Skipped => Err(claim.ownership().lost().into()),
    }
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
        block_on(finish(self.commit.start(Caller::Blocking)?))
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
            let finished = finish(self.commit.start_elsewhere().await?).await;
            if is_yield_due(Caller::Async, 1) {
                yield_now().await;
            }
            finished
        })
    }
}

impl<F> fmt::Debug for CompleteWithOp<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompleteWithOp").field("claim", &self.commit.key).finish_non_exhaustive()
    }
}
