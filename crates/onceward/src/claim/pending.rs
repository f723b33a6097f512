//! A claim that has no answer yet: its state machine, joined to the store.
//!
//! The machine decides. This adds what it cannot do itself: tokens, leases, decryption, counting,
//! and taking back a claim whose caller is gone.

use std::sync::Arc;

use onceward_core::rules::Action;
use onceward_core::{
    Caller, ClaimMachine, Error, ErrorKind, IdHash, Next, Reply, Result, Seen, Swap, Swapped,
    Timestamp, Write, ready,
};

use crate::base::stats::Counted;
use crate::claim::guard::Claim;
use crate::claim::outcome::{Answer, Outcome};
use crate::claim::ownership::{Lease, Ownership};
use crate::state::sent::Sent;
use crate::state::store::StoreState;

pub(crate) struct PendingClaim {
    pub(crate) store: Arc<StoreState>,
    pub(crate) machine: ClaimMachine,
    pub(crate) quota: onceward_core::Quota,
    pub(crate) hash: IdHash,
    lease: Lease,
    /// Whether a swap may have made it the owner. It then counts as an open claim of the store.
    may_own: bool,
}

/// What a driver does after a reply.
pub(crate) enum Todo {
    /// Send another swap.
    Swap,
    /// Wait for this open claim to change, and then send another swap.
    Wait(Arc<onceward_core::Record>),
    /// Give this to the caller.
    Answer(Result<Answer>),
}

impl PendingClaim {
    #[inline(always)]
    pub(super) fn new(
        store: Arc<StoreState>,
        machine: ClaimMachine,
        quota: onceward_core::Quota,
        hash: IdHash,
    ) -> Self {
        let lease = Lease::not_started(machine.request.lease);
        Self { store, machine, quota, hash, lease, may_own: false }
    }

    /// Counts it among the store's open claims, unless the store is closing. The caller must then
    /// send its [swap](Self::swap) at once.
    #[inline]
    pub(crate) fn enter(&mut self) -> Result<()> {
        self.store.open_claims.enter().map(|()| self.may_own = true)
    }

    /// The next swap.
    #[inline(always)]
    pub(crate) fn swap(&mut self) -> Swap {
        self.lease.start(&self.store);
        let expect =
            self.machine.propose(self.store.mint_token(), self.lease.to_store(&self.store));
        let (quota, hash) = (self.quota, Some(self.hash));
        Swap {
            expect,
            write: Write::Put(self.machine.proposal()),
            quota,
            may_be_unsynced: false,
            cap: None,
            has_waited_for_room: false,
            hash,
        }
    }

    /// The reply in place of a swap that the store refused because it is closing. It makes no new
    /// owner then, but a caller that has waited still gets a last look at its key.
    #[cold]
    pub(super) fn while_closing(&self, refusal: Error, has_waited: bool, caller: Caller) -> Sent {
        if !has_waited || self.machine.replaces().is_some() {
            return ready(Err(refusal)).into();
        }
        let seen = self.store.backend.load(&self.machine.request.id, caller);
        let reply: Reply<_> = Box::pin(async {
            let seen = Some(seen.await?).filter(|seen| seen.record.is_some());
            seen.map(Swapped::Refused).ok_or(refusal)
        });
        reply.into()
    }

    /// Takes the reply to the last swap. A read of the key counts as a refusal.
    #[inline]
    pub(crate) fn advance(&mut self, reply: Result<Swapped>, may_wait: bool) -> Todo {
        let (reply, encrypted) = match reply.and_then(|reply| self.decrypted(reply)) {
            Ok(decrypted) => decrypted,
            Err(error) => {
                if self.may_own && error.may_have_committed() {
                    self.take_back();
                }
                self.leave();
                return Todo::Answer(Err(error));
            }
        };
        let todo = match self.machine.advance(reply, may_wait) {
            Next::Own(written_at) => return Todo::Answer(Ok(self.own(written_at))),
            Next::Swap => Todo::Swap,
            Next::Wait(held) => Todo::Wait(held),
            Next::Answer(verdict, record, now) => {
                let request = &self.machine.request;
                Todo::Answer(Answer::of(verdict, (encrypted, record), now, request))
            }
        };
        self.leave();
        todo
    }

    /// Also returns the record as it is stored, if that is encrypted.
    #[inline]
    fn decrypted(
        &self,
        mut reply: Swapped,
    ) -> Result<(Swapped, Option<Arc<onceward_core::Record>>)> {
        let mut encrypted = None;
        if let Swapped::Refused(Seen { record: Some(record), .. }) = &mut reply
            && record.encrypted_with().is_some()
        {
            let plain = self.store.decrypt_or_report(record.clone())?;
            encrypted = Some(std::mem::replace(record, plain));
        }
        Ok((reply, encrypted))
    }

    /// The guard takes over its place among the store's open claims.
    fn own(&mut self, written_at: Timestamp) -> Answer {
        self.may_own = false;
        let claim = Claim::new(self.ownership(written_at));
        let is_recovered = claim.attempt() > 1;
        Answer::Outcome(if is_recovered {
            Outcome::Recovered(claim)
        } else {
            Outcome::Claimed(claim)
        })
    }

    #[inline(always)]
    fn ownership(&self, written_at: Timestamp) -> Arc<Ownership> {
        Ownership::new(self.store.clone(), &self.machine, written_at, self.hash, self.lease)
    }

    #[inline]
    fn leave(&mut self) {
        if std::mem::take(&mut self.may_own) {
            self.store.open_claims.leave();
        }
    }

    #[inline]
    pub(crate) fn count(&self, answer: &Result<Answer>) {
        let (counted, error) = match answer {
            Ok(answer) => (answer.counted(), None),
            Err(error) if error.kind() == ErrorKind::Erased => (Counted::Replayed, None),
            Err(error) => (Counted::ClaimError, Some(error)),
        };
        self.store.counters.note_claim(counted, &self.machine.request.id, error);
    }

    /// Undoes a claim that nobody will hear of, because its future was dropped or its reply lost.
    #[cold]
    fn take_back(&mut self) {
        self.ownership(Timestamp::default()).leave(Action::Release);
        self.leave();
    }
}

impl Drop for PendingClaim {
    #[inline]
    fn drop(&mut self) {
        if self.may_own {
            self.take_back();
        }
    }
}
