use std::pin::Pin;
use std::time::Duration;

use onceward_core::rules::Request;
use onceward_core::{Caller, Fingerprint, RecordId, Result, Span};

use super::Outcome;
use super::contest::Contest;
use crate::op::block_on;
use crate::policy::Terms;
use crate::tables::refuse_reentry;
use crate::{Store, Tenant};

/// A claim that has not started. Set its options, then `.await` it or call
/// [`blocking`](Self::blocking). Dropping its future at any point leaves the key unclaimed.
///
/// # Errors
/// An empty or oversized key and a zero or overflowing TTL or lease change nothing. A new key is
/// refused at a quota, on a full disk, and once the store is closing.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct ClaimOp {
    store: Store,
    id: Result<RecordId>,
    pub(crate) fingerprint: Fingerprint,
    terms: Terms,
    ttl: Option<Duration>,
    lease: Option<Duration>,
    wait: Duration,
}

/// What a claim that may decline to take over can hear.
#[derive(Debug)]
pub enum Answer {
    /// The same as any claim.
    Outcome(Outcome),
    /// The owner vanished. Nothing was written.
    InDoubt(crate::Record),
}

impl ClaimOp {
    pub(crate) fn new(tenant: &Tenant, key: &[u8], fingerprint: Fingerprint) -> Self {
        let (store, terms) = (tenant.store.clone(), tenant.store.0.terms(&tenant.name));
        Self {
            store,
            id: tenant.id(key),
            fingerprint,
            terms,
            ttl: None,
            lease: None,
            wait: Duration::ZERO,
        }
    }

    /// How long the result is kept after its completion, in place of the tenant's TTL.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Ends the claim after this long unless it is [renewed](crate::Claim::renew), for handlers
    /// that may hang. From then on its writes are refused, and the next caller gets
    /// [`Outcome::Recovered`]. Without a lease, a claim lasts as long as its guard.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// Waits up to this long for another owner to finish or vanish before it answers
    /// [`Outcome::InProgress`]. This is real time, even under a manual clock.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Runs the call on this thread. It needs no async runtime.
    pub fn blocking(self) -> Result<Outcome> {
        block_on(self.outcome(Caller::Blocking))
    }

    fn outcome(self, caller: Caller) -> impl Future<Output = Result<Outcome>> {
        self.start(
            caller,
            true,
            || None,
            |answer| match answer {
                Answer::Outcome(outcome) => outcome,
                Answer::InDoubt(_) => {
                    unreachable!("a claim that takes over leaves nothing in doubt")
                }
            },
        )
    }

    pub(crate) fn answer(
        self,
        caller: Caller,
        take_over: bool,
        format_1: impl Fn() -> Option<Fingerprint>,
    ) -> impl Future<Output = Result<Answer>> {
        self.start(caller, take_over, format_1, |answer| answer)
    }

    /// Not an `async fn`, nor a nest of them: each would keep its own copy of the arguments, and
    /// with a thousand callers the size of this future shows in the rate.
    fn start<T>(
        self,
        caller: Caller,
        take_over: bool,
        format_1: impl Fn() -> Option<Fingerprint>,
        convert: fn(Answer) -> T,
    ) -> impl Future<Output = Result<T>> {
        let mut contest = self.contest(caller, take_over);
        async move {
            let contest = contest.as_mut().map_err(|error| error.clone())?;
            let answer = contest.decide(format_1).await;
            contest.count(&answer);
            answer.map(convert)
        }
    }

    fn contest(self, caller: Caller, take_over: bool) -> Result<Contest> {
        refuse_reentry(caller)?;
        let ttl = self.ttl.map_or(Ok(self.terms.ttl), |ttl| Span::checked("TTL", ttl))?;
        let lease = self.lease.map(|lease| Span::checked("lease", lease)).transpose()?;
        let keep_abandoned = self.store.0.settings.abandoned_ttl.max(ttl);
        let request =
            Request { id: self.id?, fingerprint: self.fingerprint, lease, keep_abandoned };
        Ok(Contest {
            store: self.store,
            request,
            ttl,
            lease,
            quota: self.terms.quota,
            wait: self.wait,
            caller,
            take_over,
            bid: None,
            waiter: None,
        })
    }
}

impl IntoFuture for ClaimOp {
    type Output = Result<Outcome>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Outcome>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.outcome(Caller::Async))
    }
}
