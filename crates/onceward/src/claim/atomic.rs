//! A claim, a closure over the tables and a result, as one write.

use std::fmt;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;

use onceward_core::rules::{self, Verdict};
use onceward_core::{
    Access, Caller, Ending, Error, ErrorKind, Record, Reply, Result, Seen, Swap, Swapped,
    TenantName, Write,
};

use super::contest::Contest;
use super::request::takeover;
use super::waiters::Waiter;
use super::{Answer, Busy, ClaimOp, Mismatch, Outcome, Stored};
use crate::Transaction;
use crate::op::block_on;
use crate::stats::Counted;
use crate::tables::run_closure;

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
    /// An ordinary claim on the key was abandoned. See [`AtomicOp::resume`].
    InDoubt(crate::Record),
    /// The key was first used with another fingerprint.
    Mismatch(Mismatch),
}

impl ClaimOp {
    /// Claims the key, runs the closure on the tenant's tables and stores its result, all in one
    /// write. That takes one sync where [`Claim::complete_with`](crate::Claim::complete_with) takes
    /// two, and a crash leaves all or nothing, so the key is never in doubt.
    ///
    /// The closure's whole effect must be in the tables. If it fails or panics, the key stays as it
    /// was. The rules for closures and the errors are those of `complete_with`, and of a claim.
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

/// A call, which a graceful close waits for.
struct Call<F> {
    contest: Contest,
    closure: Option<F>,
}

/// A turn at the tables, and its write, which is on its way.
struct Tried<F, R, E> {
    call: Call<F>,
    /// `None` if the key had changed, so that the closure did not run.
    result: Option<std::thread::Result<Result<R, E>>>,
    reply: Reply<Option<Swapped>>,
}

impl<F, R, E> AtomicOp<F>
where
    F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
    R: AsRef<[u8]>,
    E: From<Error>,
{
    /// Runs the closure also for a key whose ordinary claim was abandoned. That is safe if such a
    /// claim can have had no effect outside the tables.
    pub fn resume(self) -> Self {
        Self { resume: true, ..self }
    }

    /// Runs the call and the closure on this thread.
    pub fn blocking(self) -> Result<Atomic<R>, E> {
        block_on(
            self.start(Caller::Blocking, async |call, seen| call.try_once(seen, Caller::Blocking)),
        )
    }

    async fn start<T: Future<Output = Result<Tried<F, R, E>>>>(
        self,
        caller: Caller,
        at_the_tables: impl Fn(Call<F>, Option<Arc<Record>>) -> T,
    ) -> Result<Atomic<R>, E> {
        let contest = self.claim.contest(caller, takeover(self.resume))?;
        let (store, id) = (contest.store.clone(), contest.request.id.clone());
        store.tables()?;
        let decided = Self::decide(contest, self.closure, at_the_tables).await;
        decided.inspect_err(|error| store.0.note_claim(Counted::ClaimError, &id, Some(error)))?
    }

    /// The outer error is the store's, and the inner one the closure's.
    async fn decide<T: Future<Output = Result<Tried<F, R, E>>>>(
        contest: Contest,
        closure: F,
        at_the_tables: impl Fn(Call<F>, Option<Arc<Record>>) -> T,
    ) -> Result<Result<Atomic<R>, E>> {
        let (store, caller) = (contest.store.clone(), contest.caller);
        store.0.open_claims.enter()?;
        let mut call = Call { contest, closure: Some(closure) };
        let mut waiter = None;
        loop {
            let Contest { request, wait, .. } = &call.contest;
            let Seen { record: stored, now } = store.0.backend.load(&request.id, caller).await?;
            let record = stored.clone().map(|it| store.0.encryption.decrypt(it)).transpose()?;
            if let Some((stored, record)) = stored.zip(record.clone()) {
                let verdict = rules::judge(&record, now, request, || None);
                if verdict == Verdict::Busy && !wait.is_zero() {
                    let join = || Waiter::join(store.clone(), request.id.clone(), *wait);
                    if waiter.get_or_insert_with(join).wait(&record).await {
                        continue;
                    }
                }
                if verdict != Verdict::Available
                    || call.closure.is_none() && record.unfinished().is_some()
                {
                    return Ok(Ok(call.answer(Answer::of(
                        verdict,
                        (stored, record),
                        now,
                        request,
                    ))));
                }
            }
            if call.closure.is_none() {
                let message =
                    format!("{:?} was claimed and released while the closure ran", request.id);
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            let is_takeover = record.as_ref().is_some_and(|it| it.unfinished().is_some());
            let counted = if is_takeover { Counted::Recovered } else { Counted::Claimed };
            let Tried { call: back, result, reply } = at_the_tables(call, record).await?;
            call = back;
            // Also after an error of the closure's, which may tell of rows that are not durable yet.
            let swapped = reply.await;
            match (
                result.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))),
                swapped?,
            ) {
                (Some(Ok(value)), Some(Swapped::Applied(_))) => {
                    store.0.note_claim(counted, &call.contest.request.id, None);
                    return Ok(Ok(Atomic::Committed(value)));
                }
                (Some(Err(error)), _) => return Ok(Err(error)),
                // Another caller was first.
                _ => {}
            }
        }
    }
}

impl<F> Call<F> {
    /// Runs the closure if the key is still as `seen`. Calls for one tenant take turns here, so of
    /// those with one key only the first runs it.
    fn try_once<R: AsRef<[u8]>, E: From<Error>>(
        mut self,
        seen: Option<Arc<Record>>,
        caller: Caller,
    ) -> Result<Tried<F, R, E>>
    where
        F: FnOnce(&mut Transaction<'_>) -> Result<R, E>,
    {
        let Contest { store, request, quota, .. } = &self.contest;
        let (tables, tenant) = (store.tables()?, TenantName::new(request.id.tenant())?);
        let (mut result, version) = (Ok(None), seen.as_ref().map(|record| record.version));
        let reply = tables.transact(&tenant, Access::Write, caller, &mut |transaction| {
            let is_as_seen = match tables.peek(&request.id) {
                Ok(now) => now.record.map(|record| record.version) == version,
                Err(error) => {
                    result = Err(error);
                    false
                }
            };
            let Some(closure) = self.closure.take_if(|_| is_as_seen) else {
                return Ending::Discard;
            };
            let (expect, claimed) = rules::claim(request, store.0.mint_token(), seen.as_deref());
            let ttl = claimed.claim_ttl().unwrap_or(request.ttl);
            let checked =
                |result: &[u8]| store.0.result_for(&request.id, claimed.result_form(), result);
            let (ran, action) = run_closure(transaction, &tenant, closure, store, checked, ttl);
            result = Ok(Some(ran));
            let Some(action) = action else { return Ending::Discard };
            let mut write = rules::act(&claimed, claimed.version, action);
            if let Write::Put(record) = &mut write {
                record.created_at = claimed.created_at;
            }
            let write = store.0.encryption.encrypt(write);
            Ending::CommitWith(Box::new(Swap { expect, write, quota: *quota }))
        });
        Ok(Tried { call: self, result: result?, reply })
    }

    fn answer<R>(&self, answer: Answer) -> Atomic<R> {
        self.contest.count(Ok(&answer));
        match answer {
            Answer::InDoubt(record) => Atomic::InDoubt(record),
            Answer::Outcome(Outcome::Completed(stored)) => Atomic::Completed(stored),
            Answer::Outcome(Outcome::Failed(stored)) => Atomic::Failed(stored),
            Answer::Outcome(Outcome::InProgress(busy)) => Atomic::InProgress(busy),
            Answer::Outcome(Outcome::Mismatch(mismatch)) => Atomic::Mismatch(mismatch),
            other => unreachable!("an atomic call is never answered with {other:?}"),
        }
    }
}

impl<F> Drop for Call<F> {
    fn drop(&mut self) {
        self.contest.store.0.open_claims.leave();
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
        Box::pin(self.start(Caller::Async, |call: Call<F>, seen| async move {
            let store = call.contest.store.clone();
            let tenant = TenantName::new(call.contest.request.id.tenant())?;
            let try_once = move || call.try_once(seen, Caller::Async);
            store.on_table_thread(&tenant, Access::Write, Caller::Async, try_once).await?
        }))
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
