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
use crate::stats::Counted;
use crate::{Status, Store};

pub(super) struct Contest {
    pub(super) store: Store,
    pub(super) request: Request,
    pub(super) lease: Option<Span>,
    pub(super) claimant: Claimant,
    pub(super) quota: Quota,
    pub(super) wait: Duration,
    pub(super) caller: Caller,
    /// Counts as an open claim of the store for as long as it is here.
    pub(super) bid: Option<Bid>,
    pub(super) waiter: Option<Box<Waiter>>,
}

/// A claim on its way: what it takes, beside the request, to make its record again.
pub(super) struct Bid {
    token: Token,
    lease: Lease,
    /// The record that gives way to it, decrypted.
    replaced: Option<Arc<Record>>,
}

/// Who claims the key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claimant {
    /// A caller with a request, who replays results of this form.
    Reader(ResultForm),
    /// It has no request of its own, so the key keeps its fingerprint.
    Reconciler,
}

impl Contest {
    /// `answered` is the answer to a bid that was made already. See [`rules::judge`] for `format_1`.
    pub(super) async fn decide(
        &mut self,
        mut answered: Option<Result<Swapped>>,
        format_1: impl Fn() -> Option<Fingerprint>,
    ) -> Result<Answer> {
        let mut replaced = None;
        loop {
            let is_takeover = replaced.is_some();
            let swapped = match answered.take() {
                Some(swapped) => swapped,
                None => match self.bid(replaced.take()) {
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
            let Some(stored) = record else {
                self.lost();
                continue;
            };
            let record =
                self.store.0.encryption.decrypt(stored.clone()).inspect_err(|_| self.lost())?;
            let verdict = rules::judge(&record, now, &self.request, &format_1);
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
            if verdict == Verdict::Available {
                replaced = Some(record);
                continue;
            }
            return Ok(Answer::of(verdict, (stored, record), now, &self.request));
        }
    }

    /// Bids once for a decrypted abandoned record, and gives up if that has changed.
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
    pub(super) fn bid(&mut self, replaced: Option<Arc<Record>>) -> Result<Swap> {
        let store = &self.store.0;
        store.open_claims.enter()?;
        let lease = Lease::starting_now(self.lease, store);
        self.request.lease = lease.to_store(store);
        let token = match self.claimant {
            Claimant::Reader(form) => store.mint_token().with_result_form(Some(form)),
            Claimant::Reconciler => replaced
                .as_ref()
                .map_or_else(|| store.mint_token(), |it| store.mint_token_after(it)),
        };
        let bid = Bid { token, lease, replaced };
        let (expect, record) = self.claim_of(&bid);
        self.bid = Some(bid);
        Ok(Swap { expect, write: store.encryption.encrypt(Write::Put(record)), quota: self.quota })
    }

    fn claim_of(&self, bid: &Bid) -> (Expect, Record) {
        let (expect, mut record) = rules::claim(&self.request, bid.token, bid.replaced.as_deref());
        if let (Some(abandoned), Claimant::Reconciler) = (&bid.replaced, self.claimant) {
            record.fingerprint = abandoned.fingerprint;
        }
        (expect, record)
    }

    fn ownership(&self, bid: Bid, written_at: Timestamp) -> Ownership {
        let claimed = Record { written_at, ..self.claim_of(&bid).1 };
        let earlier = bid.replaced.filter(|replaced| replaced.unfinished().is_some());
        Ownership::new(self.store.clone(), claimed, bid.lease, earlier.map(|it| it.held_until()))
    }

    pub(super) fn won(&mut self, written_at: Timestamp) -> Outcome {
        let bid = self.bid.take().expect("here until it is decided");
        let claim = Claim::new(self.ownership(bid, written_at));
        if claim.attempt() > 1 { Outcome::Recovered(claim) } else { Outcome::Claimed(claim) }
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
            Ok(Answer::OtherType { .. }) => Counted::Mismatched,
            Ok(Answer::InDoubt(record)) if record.status() == Status::TurnedAway => {
                Counted::TurnedAway
            }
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
