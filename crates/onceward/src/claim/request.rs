use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use onceward_core::rules::{self, Action, Request, Verdict};
use onceward_core::{
    Caller, Fingerprint, Quota, Record, RecordId, Result, Seen, Span, Swap, Swapped, Timestamp,
    Write,
};

use super::ownership::{Lease, Ownership};
use super::{Busy, Claim, Mismatch, Outcome, Stored};
use crate::op::block_on;
use crate::policy::Terms;
use crate::shutdown::{Admission, delay};
use crate::stats::Counted;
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

    /// Ends the claim after this long unless it is [renewed](Claim::renew), for handlers that may
    /// hang. From then on its writes are refused, and the next caller gets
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
        self.start(caller, true, |answer| match answer {
            Answer::Outcome(outcome) => outcome,
            Answer::InDoubt(_) => unreachable!("a claim that takes over leaves nothing in doubt"),
        })
    }

    pub(crate) fn answer(
        self,
        caller: Caller,
        take_over: bool,
    ) -> impl Future<Output = Result<Answer>> {
        self.start(caller, take_over, |answer| answer)
    }

    /// Not an `async fn`, nor a nest of them: each would keep its own copy of the arguments, and
    /// with a thousand callers the size of this future shows in the rate.
    fn start<T>(
        self,
        caller: Caller,
        take_over: bool,
        convert: fn(Answer) -> T,
    ) -> impl Future<Output = Result<T>> {
        let mut contest = self.contest(caller, take_over);
        async move {
            let contest = contest.as_mut().map_err(|error| error.clone())?;
            let answer = contest.decide().await;
            contest.store.0.note_claim(
                counted(&answer),
                &contest.request.id,
                answer.as_ref().err(),
            );
            answer.map(convert)
        }
    }

    fn contest(self, caller: Caller, take_over: bool) -> Result<Contest> {
        refuse_reentry()?;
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

fn counted(answer: &Result<Answer>) -> Counted {
    match answer {
        Ok(Answer::Outcome(Outcome::Claimed(_))) => Counted::Claimed,
        Ok(Answer::Outcome(Outcome::Recovered(_))) => Counted::Recovered,
        Ok(Answer::Outcome(Outcome::Completed(_) | Outcome::Failed(_))) => Counted::Replayed,
        Ok(Answer::Outcome(Outcome::InProgress(_))) => Counted::InProgress,
        Ok(Answer::Outcome(Outcome::Mismatch(_))) => Counted::Mismatched,
        Ok(Answer::InDoubt(_)) => Counted::InDoubt,
        Err(_) => Counted::ClaimError,
    }
}

struct Contest {
    store: Store,
    request: Request,
    ttl: Span,
    lease: Option<Span>,
    quota: Quota,
    wait: Duration,
    caller: Caller,
    take_over: bool,
}

impl Contest {
    async fn decide(&mut self) -> Result<Answer> {
        let (mut abandoned, mut may_wait, mut deadline) = (None, !self.wait.is_zero(), None);
        loop {
            let (bid, reply) = self.submit(abandoned.take())?;
            let (record, now) = match reply.await {
                Ok(Swapped::Applied(written_at)) => {
                    return Ok(Answer::Outcome(bid.won(written_at)));
                }
                Ok(Swapped::Refused(Seen { record, now })) => {
                    bid.lost();
                    let Some(record) = record else { continue };
                    (record, now)
                }
                Err(error) => {
                    if !error.may_have_committed() {
                        bid.lost();
                    }
                    return Err(error);
                }
            };
            return Ok(Answer::Outcome(
                match rules::judge(&record, now, self.request.fingerprint) {
                    Verdict::Abandoned if self.take_over => {
                        abandoned = Some(record);
                        continue;
                    }
                    Verdict::Busy if may_wait => {
                        let deadline = deadline.get_or_insert_with(|| delay(self.wait));
                        let changed = self.store.0.backend.changed(&record);
                        may_wait = or(
                            async {
                                deadline.await;
                                false
                            },
                            async {
                                changed.await;
                                true
                            },
                        )
                        .await;
                        continue;
                    }
                    Verdict::Abandoned => {
                        return Ok(Answer::InDoubt(crate::Record::new(record, now)));
                    }
                    Verdict::Busy => Outcome::InProgress(Busy::new(&record, now)),
                    Verdict::Mismatch => {
                        Outcome::Mismatch(Mismatch { first_used_at: record.created().into() })
                    }
                    Verdict::Completed => Outcome::Completed(Stored(record)),
                    Verdict::Failed => Outcome::Failed(Stored(record)),
                },
            ));
        }
    }

    fn submit(
        &mut self,
        abandoned: Option<Box<Record>>,
    ) -> Result<(Bid, impl Future<Output = Result<Swapped>> + use<>)> {
        let (admission, store) = (Admission::new(self.store.clone())?, &self.store.0);
        let lease = Lease::starting_now(self.lease, store);
        self.request.lease = lease.to_store(store);
        let (expect, record) =
            rules::claim(&self.request, store.tokens.mint(), abandoned.as_deref());
        let swap = Swap { expect, write: Write::Put(record.clone()), quota: self.quota };
        let abandoned_at = abandoned.map(|earlier| earlier.held_until());
        let bid = Bid(Some((
            Ownership::new(self.store.clone(), record, self.ttl, lease, abandoned_at),
            admission,
        )));
        Ok((bid, store.swap(swap, self.caller)))
    }
}

/// A claim on its way. Dropping it takes back a claim that nobody will hear of, because its future
/// was dropped or its reply was lost.
struct Bid(Option<(Arc<Ownership>, Admission)>);

impl Bid {
    fn won(mut self, written_at: Timestamp) -> Outcome {
        let (mut ownership, admission) = self.0.take().expect("armed until it is decided");
        let owned = Arc::get_mut(&mut ownership).expect("not shared yet");
        owned.claimed.written_at = written_at;
        let outcome =
            if owned.abandoned_at.is_some() { Outcome::Recovered } else { Outcome::Claimed };
        outcome(Claim::new(ownership, admission))
    }

    fn lost(mut self) {
        self.0 = None;
    }
}

impl Drop for Bid {
    fn drop(&mut self) {
        if let Some((ownership, _)) = &self.0 {
            ownership.leave(Action::Release);
        }
    }
}
