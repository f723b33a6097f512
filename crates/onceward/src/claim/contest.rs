//! Bidding for a key until there is an answer.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::{self, Action, Request, Verdict};
use onceward_core::{
    Caller, Expect, Fingerprint, Quota, Record, Result, Seen, Span, Swap, Swapped, Timestamp,
    Token, Write,
};

use super::ownership::{Lease, Ownership};
use super::waiters::Waiter;
use super::{Answer, Busy, Claim, Mismatch, Outcome, Stored};
use crate::Store;
use crate::stats::Counted;
use crate::store::Sent;

pub(super) struct Contest {
    pub(super) store: Store,
    pub(super) request: Request,
    pub(super) ttl: Span,
    pub(super) lease: Option<Span>,
    pub(super) quota: Quota,
    pub(super) wait: Duration,
    pub(super) caller: Caller,
    pub(super) take_over: bool,
    /// Counts as an open claim of the store for as long as it is here.
    pub(super) bid: Option<Bid>,
    pub(super) waiter: Option<Box<Waiter>>,
}

/// A claim on its way: what it takes, beside the request, to make its record again.
pub(super) struct Bid {
    token: Token,
    lease: Lease,
    abandoned: Option<Arc<Record>>,
}

impl Contest {
    /// See [`rules::judge`] for `format_1`.
    pub(super) async fn decide(
        &mut self,
        format_1: impl Fn() -> Option<Fingerprint>,
    ) -> Result<Answer> {
        let mut abandoned = None;
        loop {
            let is_takeover = abandoned.is_some();
            let Seen { record, now } = match self.submit(abandoned.take()) {
                Ok(mut sent) => match poll_fn(|context| sent.poll(&self.store.0, context)).await {
                    Ok(Swapped::Applied(at)) => return Ok(Answer::Outcome(self.won(at))),
                    Ok(Swapped::Refused(seen)) => seen,
                    Err(error) if error.may_have_committed() => return Err(error),
                    Err(error) => {
                        self.lost();
                        return Err(error);
                    }
                },
                // A closing store makes no new owner, but still answers those who were waiting.
                Err(closing) if self.waiter.is_some() && !is_takeover => {
                    let seen = self.store.0.backend.load(&self.request.id, self.caller).await?;
                    Some(seen).filter(|seen| seen.record.is_some()).ok_or(closing)?
                }
                Err(closing) => return Err(closing),
            };
            let Some(record) = record else {
                self.lost();
                continue;
            };
            let verdict = rules::judge(&record, now, self.request.fingerprint, &format_1);
            // It joins before its bid ends, so that a close cannot slip in between.
            if verdict == Verdict::Busy && !self.wait.is_zero() && self.waiter.is_none() {
                let waiter = Waiter::join(self.store.clone(), self.request.id.clone(), self.wait);
                self.waiter = Some(waiter.into());
            }
            self.lost();
            if let Some(waiter) = &mut self.waiter {
                waiter.saw_result = record.result().is_some();
                if verdict == Verdict::Busy && Box::pin(waiter.wait(&record)).await {
                    continue;
                }
            }
            return Ok(Answer::Outcome(match verdict {
                Verdict::Abandoned if self.take_over => {
                    abandoned = Some(record);
                    continue;
                }
                Verdict::Abandoned => return Ok(Answer::InDoubt(crate::Record::new(record, now))),
                Verdict::Busy => Outcome::InProgress(Busy::new(&record, now)),
                Verdict::Mismatch => {
                    Outcome::Mismatch(Mismatch { first_used_at: record.created().into() })
                }
                Verdict::Completed => Outcome::Completed(Stored(record)),
                Verdict::Failed => Outcome::Failed(Stored(record)),
            }));
        }
    }

    fn submit(&mut self, abandoned: Option<Arc<Record>>) -> Result<Sent> {
        let store = &self.store.0;
        store.open_claims.enter()?;
        let lease = Lease::starting_now(self.lease, store);
        self.request.lease = lease.to_store(store);
        let bid = Bid { token: store.mint_token(), lease, abandoned };
        let (expect, record) = self.claim_of(&bid);
        self.bid = Some(bid);
        Ok(store.send(Swap { expect, write: Write::Put(record), quota: self.quota }, self.caller))
    }

    fn claim_of(&self, bid: &Bid) -> (Expect, Record) {
        rules::claim(&self.request, bid.token, bid.abandoned.as_deref())
    }

    fn ownership(&self, bid: Bid, written_at: Timestamp) -> Ownership {
        let claimed = Record { written_at, ..self.claim_of(&bid).1 };
        let abandoned_at = bid.abandoned.map(|earlier| earlier.held_until());
        Ownership::new(self.store.clone(), claimed, self.ttl, bid.lease, abandoned_at)
    }

    fn won(&mut self, written_at: Timestamp) -> Outcome {
        let bid = self.bid.take().expect("here until it is decided");
        let outcome = if bid.abandoned.is_some() { Outcome::Recovered } else { Outcome::Claimed };
        outcome(Claim::new(self.ownership(bid, written_at)))
    }

    fn lost(&mut self) {
        if self.bid.take().is_some() {
            self.store.0.open_claims.leave();
        }
    }

    pub(super) fn count(&self, answer: &Result<Answer>) {
        let counted = match answer {
            Ok(Answer::Outcome(Outcome::Claimed(_))) => Counted::Claimed,
            Ok(Answer::Outcome(Outcome::Recovered(_))) => Counted::Recovered,
            Ok(Answer::Outcome(Outcome::Completed(_) | Outcome::Failed(_))) => Counted::Replayed,
            Ok(Answer::Outcome(Outcome::InProgress(_))) => Counted::InProgress,
            Ok(Answer::Outcome(Outcome::Mismatch(_))) => Counted::Mismatched,
            Ok(Answer::InDoubt(_)) => Counted::InDoubt,
            Err(_) => Counted::ClaimError,
        };
        self.store.0.note_claim(counted, &self.request.id, answer.as_ref().err());
    }
}

impl Drop for Contest {
    /// Undoes a claim that nobody will hear of, because its future was dropped or its reply lost.
    fn drop(&mut self) {
        if let Some(bid) = self.bid.take() {
            self.ownership(bid, Timestamp::default()).leave(Action::Release);
            self.store.0.open_claims.leave();
        }
    }
}
