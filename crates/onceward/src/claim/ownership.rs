//! The owner's side of an open claim, shared by its guard, its attempt values and the keep-alive.

use std::sync::Arc;
use std::time::Instant;

use onceward_core::rules::{self, Action};
use onceward_core::{
    Blob, Caller, Error, ErrorKind, Expect, Record, Result, Span, Swap, Swapped, Timestamp, Version,
};
use parking_lot::Mutex;

use crate::store::Shared;
use crate::{Op, Store};

/// The caller's lease, if it asked for one.
#[derive(Clone, Copy)]
pub(crate) struct Lease {
    length: Option<Span>,
    /// Known only where the keep-alive needs it.
    began: Option<Instant>,
}

impl Lease {
    pub(super) fn starting_now(length: Option<Span>, store: &Shared) -> Self {
        Self { length, began: store.keep_alive.as_ref().map(|_| Instant::now()) }
    }

    /// The lease to write now: on a shared backend, never longer than its liveness lease.
    pub(super) fn to_store(self, store: &Shared) -> Option<Span> {
        let (Some(keep_alive), Some(began)) = (&store.keep_alive, self.began) else {
            return self.length;
        };
        let left = self
            .length
            .map(|length| std::time::Duration::from(length).saturating_sub(began.elapsed()).into());
        Some(keep_alive.lease.min(left.unwrap_or(Span::MAX)))
    }
}

pub(crate) struct Ownership {
    pub(crate) store: Store,
    /// The record as it was claimed.
    pub(crate) claimed: Record,
    pub(crate) ttl: Span,
    pub(crate) abandoned_at: Option<Timestamp>,
    state: Mutex<State>,
}

struct State {
    /// The last version handed to a write, which may still be on its way.
    version: Version,
    /// The record as of the last write that kept the claim open.
    continued: Option<Box<Record>>,
    lease: Lease,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// A last write is on its way. No renewal may overtake it.
    Ending,
    Ended,
}

impl Ownership {
    pub(super) fn new(
        store: Store,
        claimed: Record,
        ttl: Span,
        lease: Lease,
        abandoned_at: Option<Timestamp>,
    ) -> Self {
        let state = Mutex::new(State {
            version: claimed.version,
            continued: None,
            lease,
            phase: Phase::Open,
        });
        Self { store, claimed, ttl, abandoned_at, state }
    }

    fn next_swap(&self, state: &mut State, action: Action) -> Swap {
        state.version = state.version.next();
        let write =
            rules::act(state.continued.as_deref().unwrap_or(&self.claimed), state.version, action);
        Swap::new(Expect::Held(state.version), write)
    }

    /// The swap that ends the claim.
    pub(crate) fn last_swap(&self, action: Action) -> Swap {
        let mut state = self.state.lock();
        state.phase = Phase::Ending;
        self.next_swap(&mut state, action)
    }

    /// Judges the answer to the last swap.
    pub(crate) fn ended(&self, swapped: Swapped) -> Result<()> {
        self.mark_ended();
        match swapped {
            Swapped::Applied(_) => Ok(()),
            Swapped::Refused(_) => Err(self.lost()),
        }
    }

    pub(super) fn mark_ended(&self) {
        self.state.lock().phase = Phase::Ended;
    }

    /// Ends the claim unless it has ended, and waits for nothing.
    pub(super) fn leave(&self, action: Action) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.phase, Phase::Ended) != Phase::Ended {
            let swap = self.next_swap(&mut state, action);
            drop(state);
            drop(self.store.0.backend.swap(swap, Caller::Async));
        }
    }

    fn continuing_swap(&self, state: &mut State, progress: Option<Blob>) -> Result<Swap> {
        if state.phase != Phase::Open {
            return Err(self.lost());
        }
        let swap =
            self.next_swap(state, Action::Continue(state.lease.to_store(&self.store.0), progress));
        state.continued = swap.write.record().cloned().map(Box::new);
        Ok(swap)
    }

    /// Starts the lease again, with a new recovery point if one is given.
    pub(super) fn renew(self: &Arc<Self>, progress: Option<&[u8]>) -> Op<()> {
        let limits = self.store.0.settings.limits;
        let progress =
            progress.map(|progress| limits.payload("recovery point", progress)).transpose();
        let this = self.clone();
        Op::new(|caller| async move {
            let (store, progress) = (&this.store.0, progress?);
            let swap = {
                let mut state = this.state.lock();
                state.lease = Lease::starting_now(state.lease.length, store);
                this.continuing_swap(&mut state, progress)?
            };
            let Swapped::Refused(seen) = store.swap(swap, caller).await? else { return Ok(()) };
            // A later write of this same owner got there first, and it holds all that this one did.
            let overtaken = |record: Arc<Record>| {
                record.version.token == this.claimed.version.token && record.is_held(seen.now)
            };
            if seen.record.is_some_and(overtaken) { Ok(()) } else { Err(this.lost()) }
        })
    }

    /// The swap that extends the liveness lease, but not the caller's.
    pub(super) fn renewal(&self) -> Option<Swap> {
        let mut state = self.state.lock();
        let has_time_left = state.lease.to_store(&self.store.0) > Some(Span::default());
        has_time_left.then(|| self.continuing_swap(&mut state, None).ok()).flatten()
    }

    pub(crate) fn lost(&self) -> Error {
        let message = format!(
            "the claim on {:?} is over: it ended, its lease ran out, or it was resolved",
            self.claimed.id
        );
        Error::new(ErrorKind::ClaimLost, message)
    }
}
