//! One claim, from its first write to its answer. It does no I/O and reads no clock.
//!
//! A driver sends what the machine [proposes](ClaimMachine::propose), gives it the reply, and does
//! what it says next. Single claims, batches, `atomically` and the reconciler are such drivers.

use std::sync::Arc;

use crate::rules::{self, Request, Takeover, Verdict};
use crate::{Expect, Record, ResultForm, Seen, Span, Swapped, Timestamp, Token};

/// The state of a claim that has no answer yet.
#[derive(Debug)]
pub struct ClaimMachine {
    /// What the caller asks for.
    pub request: Request,
    claimant: Claimant,
    /// The record that gives way to the next proposal, decrypted.
    replaces: Option<Arc<Record>>,
    /// The token of the last proposal.
    token: Token,
}

#[derive(Clone, Copy, Debug)]
enum Claimant {
    /// A caller with a request, who replays results of this form.
    Caller(ResultForm),
    /// It has no request of its own, so the key keeps its fingerprint.
    Reconciler,
}

/// What the driver does after a reply.
#[derive(Debug)]
pub enum Next {
    /// Send a new proposal.
    Swap,
    /// Wait until this open claim may have changed, and then send a new proposal.
    Wait(Arc<Record>),
    /// The proposal was written at this time, so the caller owns the key.
    Own(Timestamp),
    /// The caller does not get the key, because of this record as it was at this time.
    Answer(Verdict, Arc<Record>, Timestamp),
}

impl ClaimMachine {
    /// For a caller that replays results of this form. It first expects the key to be new.
    #[inline]
    pub fn new(request: Request, form: ResultForm) -> Self {
        Self { request, claimant: Claimant::Caller(form), replaces: None, token: Token([0; 16]) }
    }

    /// Makes it a reconciler's claim on a decrypted record that it has listed.
    pub fn reconcile(&mut self, abandoned: Arc<Record>) {
        (self.claimant, self.replaces) = (Claimant::Reconciler, Some(abandoned));
    }

    /// The record that the next proposal replaces, unless it expects none.
    pub fn replaces(&self) -> Option<&Record> {
        self.replaces.as_deref()
    }

    /// Has the next proposal expect a new key again, so that it takes nothing over.
    pub fn start_over(&mut self) {
        self.replaces = None;
    }

    /// Starts the next proposal, and returns its condition. `token` must be new.
    #[inline]
    pub fn propose(&mut self, token: Token, lease: Option<Span>) -> Expect {
        self.request.lease = lease;
        self.token = match (self.claimant, &self.replaces) {
            (Claimant::Caller(form), _) => token.with_result_form(Some(form)),
            (Claimant::Reconciler, Some(abandoned)) => token.after(abandoned.version.token),
            (Claimant::Reconciler, None) => token,
        };
        self.replaces().map_or(Expect::Vacant, |replaced| Expect::Version(replaced.version))
    }

    /// The record of the last proposal. It is made anew each time, which costs less than to keep it.
    #[inline(always)]
    pub fn proposal(&self) -> Record {
        match self.replaces() {
            None => rules::first_claim(&self.request, self.token),
            Some(replaced) => self.takeover_of(replaced),
        }
    }

    fn takeover_of(&self, replaced: &Record) -> Record {
        let record = rules::later_claim(&self.request, self.token, replaced);
        match self.claimant {
            Claimant::Caller(_) => record,
            Claimant::Reconciler => Record { fingerprint: replaced.fingerprint, ..record }
                .with_extras(|it| it.reconciled.attempts += 1),
        }
    }

    /// Takes the decrypted reply to a proposal. A read of the key counts as a refusal.
    #[inline]
    pub fn advance(&mut self, reply: Swapped, may_wait: bool) -> Next {
        let Seen { record, now } = match reply {
            Swapped::Applied(written_at) => return Next::Own(written_at),
            Swapped::Refused(seen) => seen,
        };
        self.replaces = None;
        let Some(record) = record else { return Next::Swap };
        match rules::judge(&record, now, &self.request) {
            Verdict::Available => {
                self.replaces = Some(record);
                Next::Swap
            }
            Verdict::Busy if may_wait => Next::Wait(record),
            verdict => Next::Answer(verdict, record, now),
        }
    }

    /// When the attempt before the proposed one was given up.
    #[inline]
    pub fn abandoned_at(&self) -> Option<Timestamp> {
        self.replaces().filter(|it| it.unfinished().is_some()).map(Record::held_until)
    }

    /// Whether the success of the proposed claim [may be unsynced](crate::Swap::may_be_unsynced). It
    /// may not if a retry or a reconciler would run the work again unasked once the success is lost.
    /// That run could end otherwise than the client was told.
    #[inline]
    pub fn success_may_be_unsynced(&self) -> bool {
        let Request { takeover, extras, .. } = &self.request;
        // A plain claim takes over too, but its caller is told so and has to check.
        let resumes = !matches!(self.claimant, Claimant::Caller(ResultForm::Raw))
            && matches!(takeover, Takeover::Always | Takeover::RedeliveredOrInDoubt);
        let is_first_attempt = self.replaces().is_none_or(|it| it.unfinished().is_none());
        is_first_attempt && !resumes && extras.as_ref().is_none_or(|it| it.request.is_none())
    }
}
