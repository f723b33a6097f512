//! Bidding for a key until there is an answer.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::{self, Action, Request, Verdict};
use onceward_core::{
    Caller, Error, Expect, Fingerprint, Quota, Record, Result, ResultForm, Seen, Span, Swap,
    Swapped, Timestamp, Token, Write,
};

use super::ownership::{Lease, Ownership};
use super::waiters::Waiter;
use super::{Answer, Claim, Outcome};
use crate::Store;
use crate::stats::Counted;

pub(super) struct Contest {
    pub(super) store: Store,
    pub(super) request: Request,
    pub(super) ttl: Span,
    pub(super) lease: Option<Span>,
    pub(super) form: Option<ResultForm>,
    pub(super) quota: Quota,
    pub(super) wait: Duration,
    pub(super) caller: Caller,
    pub(super) if_abandoned: IfAbandoned,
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

/// What a claim does about a key whose owner has vanished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfAbandoned {
    Report,
    TakeOver,
    /// It takes over with no request of its own, so the key keeps its fingerprint.
    Reconcile,
}

impl Contest {
    /// `answered` is the answer to a bid that was made already. See [`rules::judge`] for `format_1`.
    pub(super) async fn decide(
        &mut self,
        mut answered: Option<Result<Swapped>>,
        format_1: impl Fn() -> Option<Fingerprint>,
    ) -> Result<Answer> {
        let mut abandoned = None;
        loop {
            let is_takeover = abandoned.is_some();
            let swapped = match answered.take() {
                Some(swapped) => swapped,
                None => match self.bid(abandoned.take()) {
                    Ok(swap) => self.store.0.swap(swap, self.caller).await,
                    // A closing store makes no new owner, but still answers those who were waiting.
                    Err(closing) if self.waiter.is_some() && !is_takeover => {
                        let seen = self.store.0.backend.load(&self.request.id, self.caller).await?;
                        Some(seen)
                            .filter(|seen| seen.record.is_some())
                            .map(Swapped::Refused)
                            .ok_or(closing)
                    }
                    Err(closing) => return Err(closing),
                },
            };
            let Seen { record, now } = match swapped {
                Ok(Swapped::Applied(at)) => return Ok(Answer::Outcome(self.won(at))),
                Ok(Swapped::Refused(seen)) => seen,
                Err(error) => return Err(self.failed(error)),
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
            if verdict == Verdict::Abandoned && self.if_abandoned != IfAbandoned::Report {
                abandoned = Some(record);
                continue;
            }
            return Answer::of(verdict, record, now, &self.store.0);
        }
    }

    /// Bids once for an abandoned record, and gives up if that has changed.
    pub(super) async fn take_over(mut self, abandoned: Arc<Record>) -> Result<Option<Outcome>> {
        let swap = self.bid(Some(abandoned))?;
        match self.store.0.swap(swap, self.caller).await {
            Ok(Swapped::Applied(at)) => {
                self.store.0.note_claim(Counted::Recovered, &self.request.id, None);
                Ok(Some(self.won(at)))
            }
            Ok(Swapped::Refused(_)) => {
                self.lost();
                Ok(None)
            }
            Err(error) => Err(self.failed(error)),
        }
    }

    /// The caller must send the swap at once.
    pub(super) fn bid(&mut self, abandoned: Option<Arc<Record>>) -> Result<Swap> {
        let store = &self.store.0;
        let abandoned = abandoned.map(|stored| store.encryption.decrypt(stored)).transpose()?;
        store.open_claims.enter()?;
        let lease = Lease::starting_now(self.lease, store);
        self.request.lease = lease.to_store(store);
        let token = match (&abandoned, self.if_abandoned) {
            (Some(abandoned), IfAbandoned::Reconcile) => store.mint_token_after(abandoned),
            _ => store.mint_token().with_result_form(self.form),
        };
        let bid = Bid { token, lease, abandoned };
        let (expect, record) = self.claim_of(&bid);
        self.bid = Some(bid);
        Ok(Swap { expect, write: store.encryption.encrypt(Write::Put(record)), quota: self.quota })
    }

    fn claim_of(&self, bid: &Bid) -> (Expect, Record) {
        let (expect, mut record) = rules::claim(&self.request, bid.token, bid.abandoned.as_deref());
        if let (Some(abandoned), IfAbandoned::Reconcile) = (&bid.abandoned, self.if_abandoned) {
            record.fingerprint = abandoned.fingerprint;
        }
        (expect, record)
    }

    fn ownership(&self, bid: Bid, written_at: Timestamp) -> Ownership {
        let claimed = Record { written_at, ..self.claim_of(&bid).1 };
        let abandoned_at = bid.abandoned.map(|earlier| earlier.held_until());
        Ownership::new(self.store.clone(), claimed, self.ttl, bid.lease, abandoned_at)
    }

    pub(super) fn won(&mut self, written_at: Timestamp) -> Outcome {
        let bid = self.bid.take().expect("here until it is decided");
        let outcome = if bid.abandoned.is_some() { Outcome::Recovered } else { Outcome::Claimed };
        outcome(Claim::new(self.ownership(bid, written_at)))
    }

    /// A bid that may have landed stays, so that dropping the contest takes it back.
    fn failed(&mut self, error: Error) -> Error {
        if !error.may_have_committed() {
            self.lost();
        }
        error
    }

    pub(super) fn lost(&mut self) {
        if self.bid.take().is_some() {
            self.store.0.open_claims.leave();
        }
    }

    pub(super) fn count(&self, answer: Result<&Answer, &Error>) {
        let counted = match answer {
            Ok(Answer::Outcome(Outcome::Claimed(_))) => Counted::Claimed,
            Ok(Answer::Outcome(Outcome::Recovered(_))) => Counted::Recovered,
            Ok(Answer::Outcome(Outcome::Completed(_) | Outcome::Failed(_))) => Counted::Replayed,
            Ok(Answer::Outcome(Outcome::InProgress(_))) => Counted::InProgress,
            Ok(Answer::Outcome(Outcome::Mismatch(_))) => Counted::Mismatched,
            Ok(Answer::InDoubt(_)) => Counted::InDoubt,
            Err(_) => Counted::ClaimError,
        };
        self.store.0.note_claim(counted, &self.request.id, answer.err());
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
