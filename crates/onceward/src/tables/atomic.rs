//! A claim, a closure over the tables and a result, as one write.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use futures_lite::future::yield_now;
use onceward_core::rules::{Action, Takeover};
use onceward_core::{
    Blob, Caller, Error, ErrorKind, RecordId, Result, Span, Swap, Swapped, TableBackend, Write,
    rules,
};

use crate::base::executor::{block_on, is_yield_due};
use crate::base::reentry::refuse_reentry;
use crate::base::stats::Counted;
use crate::claim::outcome::{Answer, Busy, Mismatch, Outcome, Stored};
use crate::claim::pending::{PendingClaim, Todo};
use crate::claim::request::{ClaimOp, takeover};
use crate::codec::record::Record;
use crate::state::store::StoreState;
use crate::state::waiters::Waiter;
use crate::tables::commit::{Commit, CommitKey, Committed, Started};
use crate::tables::thread::IfDropped;
use crate::tables::transaction::Transaction;

/// The answer to [`ClaimOp::atomically`].
pub enum Atomic<R> {
    /// The closure ran, and its writes and this result are durable.
    Committed(R),
    /// The work succeeded before. Replay its result.
    Completed(Stored),
    /// The work was refused for good before. Replay the refusal.
    Failed(Stored),
    /// An ordinary claim holds the key.
    InProgress(Busy),
    /// An ordinary claim has left the key in doubt. See [`AtomicOp::resume`].
    InDoubt(Record),
    /// The key was first used with another fingerprint.
    Mismatch(Mismatch),
}

impl ClaimOp {
    /// Claims the key, runs the closure on the tenant's tables and stores its result, all in one
    /// write. That takes one sync where [`Claim::complete_with`](crate::Claim::complete_with) takes
    /// two, and a crash leaves all or nothing, so the key is never in doubt.
    ///
    /// The closure's whole effect must be in the tables. If it fails or panics, the key stays as it
    /// was, as it does if the call is dropped before the closure's turn. The rules for closures and the
    /// errors are those of `complete_with`, and of a claim.
    ///
    /// ```
    /// use onceward::{Atomic, Fingerprint, Store};
    ///
    /// let tenant = Store::in_memory()?.tenant("bank")?;
    /// let open_account = || {
    ///     let claim = tenant.claim("open-alice", Fingerprint::of("100"));
    ///     claim.atomically(|tx| tx.put("accounts", "alice", "100").map(|()| "opened")).blocking()
    /// };
    /// assert!(matches!(open_account()?, Atomic::Committed("opened")));
    /// assert!(matches!(open_account()?, Atomic::Completed(stored) if stored.bytes() == b"opened"));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn atomically<F, R, E>(self, closure: F) -> AtomicOp<F>
    where
        F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
        R: AsRef<[u8]>,
        E: From<Error>,
    {
        AtomicOp { claim: self, closure, resume: false }
    }
}

/// A [`ClaimOp::atomically`] that has not started.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct AtomicOp<F> {
    claim: ClaimOp,
    closure: F,
    resume: bool,
}

/// The key of a call, which a graceful close waits for.
struct AtomicKey(PendingClaim);

impl CommitKey for AtomicKey {
    const IF_DROPPED: IfDropped = IfDropped::Cancel;

    fn store(&self) -> &Arc<StoreState> {
        &self.0.store
    }

    fn id(&self) -> &RecordId {
        &self.0.machine.request.id
    }

    /// A tenant's calls take turns at its tables, so of those with one key only the first runs.
    fn is_current(&self, tables: &dyn TableBackend) -> Result<bool> {
        let version = tables.peek(self.id())?.record.map(|record| record.version);
        Ok(version == self.0.machine.replaces().map(|record| record.version))
    }

    fn swap(&mut self, result: &[u8], action: fn(Blob, Span) -> Action) -> Result<Swap> {
        let PendingClaim { store, machine, quota, .. } = &mut self.0;
        let (expect, claimed) = (machine.propose(store.mint_token(), None), machine.proposal());
        let result = store.result_for(&claimed.id, claimed.result_form(), result)?;
        let ttl = claimed.claim_ttl().unwrap_or(machine.request.ttl);
        let mut write = rules::act(&claimed, claimed.version, action(result, ttl));
        if let Write::Put(record) = &mut write {
            record.created_at = claimed.created_at;
        }
        Ok(Swap { quota: *quota, ..Swap::new(expect, write) })
    }
}

impl Drop for AtomicKey {
    fn drop(&mut self) {
        self.0.store.open_claims.leave();
    }
}

impl<F, R, E> AtomicOp<F>
where
    F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
    R: AsRef<[u8]>,
    E: From<Error>,
{
    /// Runs the closure also for a key that an ordinary claim has left in doubt. That is safe if such a
    /// claim can have had no effect outside the tables.
    pub fn resume(self) -> Self {
        Self { resume: true, ..self }
    }

    /// Runs the call and the closure on this thread.
    pub fn blocking(self) -> Result<Atomic<R>, E> {
        block_on(self.start(Caller::Blocking, async |commit| commit.start(Caller::Blocking)))
    }

    async fn start<T: Future<Output = Result<Started<AtomicKey, F, R, E>>>>(
        self,
        caller: Caller,
        start_commit: impl Fn(Commit<AtomicKey, F>) -> T,
    ) -> Result<Atomic<R>, E> {
        refuse_reentry(caller)?;
        let (wait, closure) = (self.claim.options.wait, Some(self.closure));
        let pending = self.claim.into_pending(takeover(self.resume))?;
        let (store, id) = (pending.store.clone(), pending.machine.request.id.clone());
        store.tables()?;
        let decided = async {
            let waiter = Waiter::unless_zero(&store, wait);
            pending.store.open_claims.enter()?;
            decide(Commit { key: AtomicKey(pending), closure }, waiter, caller, start_commit).await
        };
        let count = |error: &_| store.counters.note_claim(Counted::ClaimError, &id, Some(error));
        let decided = decided.await.inspect_err(count);
        if is_yield_due(caller, 1) {
            yield_now().await;
        }
        decided?
    }
}

/// The driver of the state machine. It reads the key where another would send a swap, and commits
/// where that swap would be applied. The outer error is the store's, and is not counted yet.
async fn decide<F, R, E: From<Error>, T: Future<Output = Result<Started<AtomicKey, F, R, E>>>>(
    mut commit: Commit<AtomicKey, F>,
    mut waiter: Option<Box<Waiter>>,
    caller: Caller,
    start_commit: impl Fn(Commit<AtomicKey, F>) -> T,
) -> Result<Result<Atomic<R>, E>> {
    loop {
        let pending = &mut commit.key.0;
        let seen = pending.store.backend.load(&pending.machine.request.id, caller).await?;
        let may_wait = waiter.as_ref().is_some_and(|waiter| waiter.has_time());
        match (pending.advance(Ok(Swapped::Refused(seen)), may_wait), &mut waiter) {
            (Todo::Wait(held), Some(waiter)) => waiter.wait(&held).await,
            (Todo::Answer(answer), waiter) => {
                pending.count(&answer);
                if let Some(waiter) = waiter {
                    waiter.leave_key(answer.as_ref().is_ok_and(Answer::is_replay));
                }
                return Ok(answer.map(Atomic::of).map_err(E::from));
            }
            _ if commit.closure.is_none() => {
                let id = commit.key.id();
                let message = format!("{id:?} was claimed and released while the closure ran");
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            _ => {
                let is_takeover =
                    pending.machine.replaces().is_some_and(|it| it.unfinished().is_some());
                let counted = if is_takeover { Counted::Recovered } else { Counted::Claimed };
                let committed;
                (commit, committed) = start_commit(commit).await?.finish().await?;
                match committed {
                    Committed::Ran(value, Swapped::Applied(_)) => {
                        commit.key.store().counters.note_claim(counted, commit.key.id(), None);
                        return Ok(Ok(Atomic::Committed(value)));
                    }
                    // Another caller was first, and the closure cannot run again.
                    Committed::Ran(..) => commit.key.0.machine.request.takeover = Takeover::Never,
                    Committed::Failed(error) => return Ok(Err(error)),
                    Committed::Skipped => {}
                }
            }
        }
    }
}

impl<R> Atomic<R> {
    fn of(answer: Answer) -> Self {
        match answer {
            Answer::InDoubt(record) => Self::InDoubt(record),
            Answer::Outcome(Outcome::Completed(stored)) => Self::Completed(stored),
            Answer::Outcome(Outcome::Failed(stored)) => Self::Failed(stored),
            Answer::Outcome(Outcome::InProgress(busy)) => Self::InProgress(busy),
            Answer::Outcome(Outcome::Mismatch(mismatch)) => Self::Mismatch(mismatch),
            other => unreachable!("an atomic call is never answered with {other:?}"),
        }
    }
}

impl<F, R, E> IntoFuture for AtomicOp<F>
where
    F: FnOnce(&mut Transaction<'_>) -> Result<R, E> + Send + 'static,
    R: AsRef<[u8]> + Send + 'static,
    E: From<Error> + Send + 'static,
{
    type Output = Result<Atomic<R>, E>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start(Caller::Async, Commit::start_elsewhere))
    }
}

impl<F> fmt::Debug for AtomicOp<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AtomicOp").field("claim", &self.claim).finish_non_exhaustive()
    }
}

impl<R> fmt::Debug for Atomic<R> {
    /// Without the result.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Committed(_) => f.write_str("Committed"),
            Self::Completed(stored) => write!(f, "Completed({stored:?})"),
            Self::Failed(stored) => write!(f, "Failed({stored:?})"),
            Self::InProgress(busy) => write!(f, "InProgress({busy:?})"),
            Self::InDoubt(record) => write!(f, "InDoubt({record:?})"),
            Self::Mismatch(mismatch) => write!(f, "Mismatch({mismatch:?})"),
        }
    }
}
