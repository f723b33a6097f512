use std::sync::Arc;
use std::time::SystemTime;

use onceward_core::rules::Action;
use onceward_core::{Blob, Result, Span};

use crate::base::op::Op;
use crate::claim::attempt::Attempt;
use crate::claim::endings::EndCall;
use crate::claim::ownership::Ownership;

/// The ownership of a key. End it with [`complete`](Self::complete), [`fail`](Self::fail) or
/// [`release`](Self::release).
///
/// Dropping it, as a panic or an early return does, leaves the key in doubt: the next caller gets
/// [`Outcome::Recovered`](crate::Outcome::Recovered). The same follows any error from a call that
/// ends it, unless that call [may have committed](crate::Error::may_have_committed).
///
/// ```
/// use onceward::{Fingerprint, Outcome, Store};
///
/// let tenant = Store::in_memory()?.tenant("shop")?;
/// let claim = || tenant.claim("order-1", Fingerprint::of("pay 10")).blocking();
///
/// let Outcome::Claimed(first) = claim()? else { panic!() };
/// first.save_progress("charged").blocking()?;
/// drop(first);
///
/// let Outcome::Recovered(second) = claim()? else { panic!() };
/// assert_eq!((second.attempt(), second.progress()), (2, Some(&b"charged"[..])));
/// second.complete("receipt").blocking()?;
/// # Ok::<(), onceward::Error>(())
/// ```
#[must_use = "dropping a claim leaves its key in doubt"]
pub struct Claim {
    pub(crate) attempt: Attempt,
}

impl Claim {
    /// It must be counted among the store's open claims already.
    #[inline]
    pub(super) fn new(ownership: Arc<Ownership>) -> Self {
        if let Some(keep_alive) = &ownership.store.keep_alive {
            keep_alive
                .watch(ownership.claimed.version.token, Arc::<Ownership>::downgrade(&ownership));
        }
        Self { attempt: Attempt(ownership) }
    }

    /// Stores a success, which every retry replays until the TTL is over.
    ///
    /// # Errors
    /// [`ClaimLost`](crate::ErrorKind::ClaimLost) after the lease has ended, and
    /// [`TooLarge`](crate::ErrorKind::TooLarge) for a result over the limit. For a key that was
    /// taken over from `run` or the HTTP layer, a result that these could not replay is
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput).
    pub fn complete(self, result: impl AsRef<[u8]>) -> Op<()> {
        self.store_result(result.as_ref(), Action::Complete)
    }

    /// Stores a final refusal, such as a declined card. It is replayed like a success.
    pub fn fail(self, result: impl AsRef<[u8]>) -> Op<()> {
        self.store_result(result.as_ref(), Action::Fail)
    }

    /// Reports that nothing happened, which frees the key.
    ///
    /// On a recovered claim, or after [`save_progress`](Self::save_progress), something may have
    /// happened all the same. The key then is in doubt again, and keeps its progress.
    pub fn release(self) -> Op<()> {
        self.end(Action::Release)
    }

    /// Stores a recovery point for any later attempt, and renews the lease. The claim stays open.
    pub fn save_progress(&self, progress: impl AsRef<[u8]>) -> Op<()> {
        self.attempt.save_progress(progress)
    }

    /// Starts the lease again. Without a lease, it only confirms that the claim still holds.
    pub fn renew(&self) -> Op<()> {
        self.attempt.renew()
    }

    /// 1 for a new key, and one more for each owner since.
    pub fn attempt(&self) -> u32 {
        self.attempt.number()
    }

    /// The last recovery point that an earlier attempt saved.
    pub fn progress(&self) -> Option<&[u8]> {
        self.attempt.progress()
    }

    /// See [`Attempt::abandoned_at`].
    pub fn abandoned_at(&self) -> Option<SystemTime> {
        self.attempt.abandoned_at()
    }

    /// See [`Attempt::downstream_key`].
    pub fn downstream_key(&self) -> String {
        self.attempt.downstream_key()
    }

    /// What a handler may know and do: the key, the stored request, and [steps](Attempt::step).
    pub fn as_attempt(&self) -> &Attempt {
        &self.attempt
    }

    pub(crate) fn ownership(&self) -> &Ownership {
        &self.attempt.0
    }

    pub(crate) fn result_action(
        &self,
        result: &[u8],
        action: fn(Blob, Span) -> Action,
    ) -> Result<Action> {
        self.ownership().store.refuse_fork()?;
        Ok(action(self.ownership().result(result)?, self.ownership().ttl()))
    }

    fn store_result(self, result: &[u8], action: fn(Blob, Span) -> Action) -> Op<()> {
        let action = self.result_action(result, action);
        EndCall::op(self, action)
    }

    pub(crate) fn end(self, action: Action) -> Op<()> {
        EndCall::op(self, Ok(action))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let ownership = self.ownership();
        if ownership.store.refuse_fork().is_err() {
            return;
        }
        if let Some(keep_alive) = &ownership.store.keep_alive {
            keep_alive.forget(ownership.claimed.version.token);
        }
        ownership.leave(Action::Abandon);
        ownership.store.open_claims.leave();
        if ownership.claimed.attempt > 1 {
            ownership.store.open_claims.reconcilers_may_go_on.notify(usize::MAX);
        }
    }
}

impl std::fmt::Debug for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Claim").field(&self.attempt).finish()
    }
}
