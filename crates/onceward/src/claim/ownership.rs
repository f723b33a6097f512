//! The owner's side of an open claim, shared by its guard, its attempt values and the keep-alive.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use onceward_core::rules::{self, Action};
use onceward_core::{
    Blob, Caller, Error, ErrorKind, Expect, Record, Result, ResultForm, Span, Swap, Swapped,
    Timestamp, Version, Write,
};
use parking_lot::Mutex;

use super::steps::Steps;
use crate::progress::Progress;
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
        let left =
            self.length.map(|length| Duration::from(length).saturating_sub(began.elapsed()).into());
        Some(keep_alive.lease.min(left.unwrap_or(Span::MAX)))
    }
}

pub(crate) struct Ownership {
    pub(crate) store: Store,
    /// The record as it was claimed, before any encryption.
    pub(crate) claimed: Record,
    pub(crate) abandoned_at: Option<Timestamp>,
    state: Mutex<State>,
    steps: OnceLock<Box<Steps>>,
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
        lease: Lease,
        abandoned_at: Option<Timestamp>,
    ) -> Self {
        let state = Mutex::new(State {
            version: claimed.version,
            continued: None,
            lease,
            phase: Phase::Open,
        });
        Self { store, claimed, abandoned_at, state, steps: OnceLock::new() }
    }

    /// How long its result is kept.
    pub(crate) fn ttl(&self) -> Span {
        self.claimed.claim_ttl().unwrap_or(self.claimed.keep)
    }

    /// What will read the result: this owner if it replays results itself, or else the first.
    pub(crate) fn reader(&self) -> Option<ResultForm> {
        self.own_form().or(self.claimed.result_form())
    }

    fn own_form(&self) -> Option<ResultForm> {
        self.claimed.version.token.result_form().filter(|&form| form != ResultForm::Raw)
    }

    /// Copies a result, unless it is too large or its reader could not replay it.
    pub(crate) fn result(&self, bytes: &[u8]) -> Result<Blob> {
        let other_reader = self.reader().filter(|_| self.own_form().is_none());
        self.store.0.result_for(&self.claimed.id, other_reader, bytes)
    }

    fn next_write(&self, state: &mut State, action: Action) -> Write {
        state.version = state.version.next();
        rules::act(self.newest(state), state.version, action)
    }

    fn newest<'a>(&'a self, state: &'a State) -> &'a Record {
        state.continued.as_deref().unwrap_or(&self.claimed)
    }

    /// Whether the key has a recovery point, a step or a stored request.
    pub(crate) fn is_resumable(&self) -> bool {
        self.claimed.request().is_some() || self.newest(&self.state.lock()).progress().is_some()
    }

    fn swap_of(&self, state: &State, write: Write) -> Swap {
        Swap::new(Expect::Held(state.version), self.store.0.encryption.encrypt(write))
    }

    fn next_swap(&self, state: &mut State, action: Action) -> Swap {
        let write = self.next_write(state, action);
        self.swap_of(state, write)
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

    /// The same for an answer that may be an error. It counts a result that was not stored.
    pub(super) fn judge_ending(&self, swapped: Result<Swapped>, has_result: bool) -> Result<()> {
        let ended = swapped.and_then(|swapped| self.ended(swapped));
        if let (Err(error), true) = (&ended, has_result) {
            self.store.0.note_result_not_stored(&self.claimed.id, error);
        }
        ended
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.state.lock().phase == Phase::Ended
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
        let write =
            self.next_write(state, Action::Continue(state.lease.to_store(&self.store.0), progress));
        state.continued = write.record().cloned().map(Box::new);
        Ok(self.swap_of(state, write))
    }

    /// Starts the lease again. `change` gets the newest recovery point, and returns the next if it
    /// changes. It runs under the lock, so that concurrent changes build on each other.
    pub(crate) fn renew(
        self: &Arc<Self>,
        change: impl FnOnce(&Self, Option<&[u8]>) -> Result<Option<Blob>> + Send + 'static,
    ) -> Op<()> {
        let this = self.clone();
        Op::new(|caller| async move {
            let store = &this.store.0;
            store.refuse_fork()?;
            let swap = {
                let state = &mut *this.state.lock();
                let progress = change(&this, this.newest(state).progress())?;
                state.lease = Lease::starting_now(state.lease.length, store);
                this.continuing_swap(state, progress)?
            };
            let Swapped::Refused(seen) = store.swap(swap, caller).await? else { return Ok(()) };
            // A later write of this same owner got there first, and it holds all that this one did.
            let overtaken = |record: Arc<Record>| {
                record.version.token == this.claimed.version.token && record.is_held(seen.now)
            };
            if seen.record.is_some_and(overtaken) { Ok(()) } else { Err(this.lost()) }
        })
    }

    pub(crate) fn steps(&self) -> &Steps {
        self.steps.get_or_init(|| {
            let history = Progress::decode(self.claimed.progress()).history;
            Steps::new(history, self.claimed.attempt, self.store.0.timer.clone()).into()
        })
    }

    /// Whether a step has begun, in this attempt or an earlier one, whose outcome is unknown.
    pub(crate) fn has_open_step(&self) -> bool {
        let has_steps = self.steps.get().is_some() || self.claimed.progress().is_some();
        // A handler that gives up before it has seen the steps of an attempt in doubt knows no more
        // about them than the store does.
        let follows_doubt = self.claimed.unfinished().is_some_and(|work| work.follows_doubt);
        has_steps && self.steps().read(|it| it.has_open_step() || follows_doubt && it.is_behind())
    }

    /// The steps share the limit on results with the request and the caller's own recovery point.
    pub(crate) fn room_for_steps(&self) -> usize {
        let state = self.state.lock();
        let beside = [Progress::decode(self.newest(&state).progress()).own, self.claimed.request()];
        let taken = beside.into_iter().flatten().map(<[u8]>::len).sum();
        self.store.0.settings.limits.result.saturating_sub(taken)
    }

    pub(crate) fn store_steps(self: &Arc<Self>) -> Op<()> {
        self.renew(|this, stored| {
            let own = Progress::decode(stored).own;
            Ok(Some((*this.steps().read(|replay| Progress::encode(own, &replay.history))).into()))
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
