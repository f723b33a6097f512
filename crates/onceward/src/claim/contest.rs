//! Bidding for a key until there is an answer.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use futures_timer::Delay;
use onceward_core::rules::{self, Action, Request, Verdict};
use onceward_core::{
    Caller, Expect, Quota, Record, Result, Seen, Span, Swap, Swapped, Timestamp, Token, Write,
};

use super::ownership::{Lease, Ownership};
use super::{Answer, Busy, Claim, Mismatch, Outcome, Stored};
use crate::Store;
use crate::shutdown::delay;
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
}

/// A claim on its way: what it takes, beside the request, to make its record again.
pub(super) struct Bid {
    token: Token,
    lease: Lease,
    abandoned: Option<Arc<Record>>,
}

impl Contest {
    pub(super) async fn decide(&mut self) -> Result<Answer> {
        let (mut abandoned, mut deadline) = (None, None);
        loop {
            let mut sent = self.submit(abandoned.take())?;
            let swapped = std::future::poll_fn(|context| sent.poll(&self.store.0, context)).await;
            let (record, now) = match swapped {
                Ok(Swapped::Applied(written_at)) => {
                    return Ok(Answer::Outcome(self.won(written_at)));
                }
                Ok(Swapped::Refused(Seen { record, now })) => {
                    self.lost();
                    let Some(record) = record else { continue };
                    (record, now)
                }
                Err(error) => {
                    if error.may_have_committed() {
                        self.take_back()
                    } else {
                        self.lost()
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
                    Verdict::Busy if !self.wait.is_zero() => {
                        let deadline = deadline.get_or_insert_with(|| delay(self.wait));
                        if !Box::pin(self.changes_in_time(record, deadline)).await {
                            self.wait = Duration::ZERO;
                        }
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

    async fn changes_in_time(&self, held: Arc<Record>, deadline: &mut Delay) -> bool {
        let changed = self.store.0.backend.changed(&held);
        let timed_out = async {
            deadline.await;
            false
        };
        or(timed_out, async {
            changed.await;
            true
        })
        .await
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
        self.bid = None;
        self.store.0.open_claims.leave();
    }

    /// Undoes a claim that nobody will hear of, because its future was dropped or its reply lost.
    fn take_back(&mut self) {
        if let Some(bid) = self.bid.take() {
            self.ownership(bid, Timestamp::default()).leave(Action::Release);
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
    fn drop(&mut self) {
        self.take_back();
    }
}
