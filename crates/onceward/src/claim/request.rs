use std::pin::Pin;
use std::time::Duration;

use futures_lite::future::or;
use onceward_core::rules::{self, Action, Request, Verdict};
use onceward_core::{
    Caller, Expect, Fingerprint, Quota, Record, RecordId, Result, Seen, Span, Swap, Swapped,
    Timestamp, Write,
};

use super::ownership::{Lease, Ownership};
use super::{Busy, Claim, Mismatch, Outcome, Stored};
use crate::op::block_on;
use crate::policy::Terms;
use crate::shutdown::{Admission, delay};
use crate::stats::Counted;
use crate::store::Shared;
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

    async fn outcome(self, caller: Caller) -> Result<Outcome> {
        match self.answer(caller, true).await? {
            Answer::Outcome(outcome) => Ok(outcome),
            Answer::InDoubt(_) => unreachable!("a claim that takes over leaves nothing in doubt"),
        }
    }

    pub(crate) async fn answer(self, caller: Caller, take_over: bool) -> Result<Answer> {
        refuse_reentry()?;
        let ttl = self.ttl.map_or(Ok(self.terms.ttl), |ttl| Span::checked("TTL", ttl))?;
        let lease = self.lease.map(|lease| Span::checked("lease", lease)).transpose()?;
        let request = Request {
            id: self.id?,
            fingerprint: self.fingerprint,
            lease: None,
            keep_abandoned: self.store.0.settings.abandoned_ttl.max(ttl),
        };
        let mut contest = Contest { request, lease, quota: self.terms.quota, caller, take_over };
        let admission = Admission::new(self.store)?;
        let store = &admission.0.0;
        let decision = contest.decide(store, self.wait).await;
        store.note_claim(
            decision.as_ref().map_or(Counted::ClaimError, Decision::counted),
            &contest.request.id,
        );
        Ok(match decision? {
            Decision::Won { record, lease, abandoned_at } => {
                let claim = Claim::new(
                    Ownership::new(admission.0.clone(), record, ttl, lease, abandoned_at),
                    admission,
                );
                Answer::Outcome(if abandoned_at.is_some() {
                    Outcome::Recovered(claim)
                } else {
                    Outcome::Claimed(claim)
                })
            }
            Decision::Lost(verdict, record, now) => Answer::Outcome(match verdict {
                Verdict::Mismatch => {
                    Outcome::Mismatch(Mismatch { first_used_at: record.created().into() })
                }
                Verdict::Completed => Outcome::Completed(Stored(record)),
                Verdict::Failed => Outcome::Failed(Stored(record)),
                Verdict::Busy => Outcome::InProgress(Busy::new(&record, now)),
                Verdict::Abandoned => return Ok(Answer::InDoubt(crate::Record::new(record, now))),
            }),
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

struct Contest {
    request: Request,
    lease: Option<Span>,
    quota: Quota,
    caller: Caller,
    take_over: bool,
}

enum Decision {
    Won { record: Record, lease: Lease, abandoned_at: Option<Timestamp> },
    Lost(Verdict, Record, Timestamp),
}

impl Decision {
    fn counted(&self) -> Counted {
        match self {
            Self::Won { abandoned_at: None, .. } => Counted::Claimed,
            Self::Won { .. } => Counted::Recovered,
            Self::Lost(Verdict::Mismatch, ..) => Counted::Mismatched,
            Self::Lost(Verdict::Completed | Verdict::Failed, ..) => Counted::Replayed,
            Self::Lost(Verdict::Busy, ..) => Counted::InProgress,
            Self::Lost(Verdict::Abandoned, ..) => Counted::InDoubt,
        }
    }
}

impl Contest {
    async fn decide(&mut self, store: &Shared, wait: Duration) -> Result<Decision> {
        let (mut abandoned, mut may_wait, mut deadline) = (None::<Record>, !wait.is_zero(), None);
        loop {
            let lease = Lease::starting_now(self.lease, store);
            self.request.lease = lease.to_store(store);
            let (expect, record) =
                rules::claim(&self.request, store.tokens.mint(), abandoned.as_ref());
            let swap = Swap { expect, write: Write::Put(record.clone()), quota: self.quota };
            let mut undo = Undo { store, record: &record, armed: true };
            let swapped = store.swap(swap, self.caller).await;
            undo.armed = swapped.as_ref().is_err_and(|error| error.may_have_committed());
            drop(undo);
            let abandoned_at = abandoned.take().map(|earlier| earlier.held_until());
            let (record, now) = match swapped? {
                Swapped::Applied(written_at) => {
                    return Ok(Decision::Won {
                        record: Record { written_at, ..record },
                        lease,
                        abandoned_at,
                    });
                }
                Swapped::Refused(Seen { record: Some(record), now }) => (record, now),
                Swapped::Refused(Seen { record: None, .. }) => continue,
            };
            match rules::judge(&record, now, self.request.fingerprint) {
                Verdict::Abandoned if self.take_over => abandoned = Some(record),
                Verdict::Busy if may_wait => {
                    let deadline = deadline.get_or_insert_with(|| delay(wait));
                    let timed_out = async {
                        deadline.await;
                        false
                    };
                    let changed = async {
                        store.backend.changed(&record).await;
                        true
                    };
                    may_wait = or(timed_out, changed).await;
                    store.open_claims.check()?;
                }
                verdict => return Ok(Decision::Lost(verdict, record, now)),
            }
        }
    }
}

/// Takes back a claim that nobody will hear of, because its future was dropped or its reply lost.
struct Undo<'a> {
    store: &'a Shared,
    record: &'a Record,
    armed: bool,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if self.armed {
            let version = self.record.version.next();
            let write = rules::act(self.record, version, Action::Release);
            drop(self.store.backend.swap(Swap::new(Expect::Held(version), write), Caller::Async));
        }
    }
}
