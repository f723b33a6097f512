//! The owner's side of an open claim, shared by its guard, its attempt values and the keep-alive.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use onceward_core::rules::Action;
use onceward_core::{
    Backend, Blob, Caller, ClaimMachine, Error, ErrorKind, Expect, IdHash, Record, Result,
    ResultForm, Span, Swap, Swapped, Timestamp, Version, rules,
};
use parking_lot::Mutex;

use crate::base::op::Op;
use crate::claim::steps::Steps;
use crate::codec::progress::Progress;
use crate::state::keep_alive::Renewable;
use crate::state::store::StoreState;

/// The caller's lease, if it asked for one.
#[derive(Clone, Copy)]
pub(crate) struct Lease {
    length: Option<Span>,
    /// Known only where the keep-alive needs it.
    began: Option<Instant>,
}

impl Lease {
    pub(super) fn not_started(length: Option<Span>) -> Self {
        Self { length, began: None }
    }

    #[inline]
    pub(super) fn start(&mut self, store: &StoreState) {
        self.began = store.keep_alive.as_ref().map(|_| Instant::now());
    }

    /// The lease to write now: on a shared backend, never longer than its liveness lease.
    pub(super) fn to_store(self, store: &StoreState) -> Option<Span> {
        let (Some(keep_alive), Some(began)) = (&store.keep_alive, self.began) else {
            return self.length;
        };
        let left =
            self.length.map(|length| Duration::from(length).saturating_sub(began.elapsed()).into());
        Some(keep_alive.lease.min(left.unwrap_or(Span::MAX)))
    }
}

pub(crate) struct Ownership {
    pub(crate) store: Arc<StoreState>,
    /// The record as it was claimed, before any encryption.
    pub(crate) claimed: Record,
    pub(crate) abandoned_at: Option<Timestamp>,
    success_may_be_unsynced: bool,
    hash: IdHash,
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
    /// The owner that the machine's last proposal makes, if it was written at this time.
    #[inline(always)]
    pub(super) fn new(
        store: Arc<StoreState>,
        machine: &ClaimMachine,
        written_at: Timestamp,
        hash: IdHash,
        lease: Lease,
    ) -> Arc<Self> {
        let claimed = Record { written_at, ..machine.proposal() };
        let state = State { version: claimed.version, continued: None, lease, phase: Phase::Open };
        Arc::new(Self {
            store,
            claimed,
            abandoned_at: machine.abandoned_at(),
            success_may_be_unsynced: machine.success_may_be_unsynced(),
            hash,
            state: state.into(),
            steps: OnceLock::new(),
        })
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
        self.store.result_for(&self.claimed.id, other_reader, bytes)
    }

    fn newest<'a>(&'a self, state: &'a State) -> &'a Record {
        state.continued.as_deref().unwrap_or(&self.claimed)
    }

    /// Whether the key has a recovery point, a step or a stored request.
    pub(crate) fn is_resumable(&self) -> bool {
        self.claimed.request().is_some() || self.newest(&self.state.lock()).progress().is_some()
    }

    #[inline(always)]
    fn next_swap(&self, state: &mut State, action: Action) -> Swap {
        state.version = state.version.next();
        Swap {
            expect: Expect::Held(state.version),
            may_be_unsynced: self.success_may_be_unsynced && matches!(action, Action::Complete(..)),
            write: rules::act(self.newest(state), state.version, action),
            quota: onceward_core::Quota::default(),
            cap: None,
            has_waited_for_room: false,
            hash: Some(self.hash),
        }
    }

    /// The swap that ends the claim.
    #[inline(always)]
    pub(crate) fn last_swap(&self, action: Action) -> Swap {
        let mut state = self.state.lock();
        state.phase = Phase::Ending;
        self.next_swap(&mut state, action)
    }

    /// The same, encrypted, for an SQL transaction, which does not go through `StoreState::send`.
    pub(crate) fn encrypted_last_swap(&self, action: Action) -> Swap {
        let mut swap = self.last_swap(action);
        self.store.encryption.encrypt(&mut swap.write);
        swap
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
            self.store.counters.note_result_not_stored(&self.claimed.id, error);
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
            let mut swap = self.next_swap(&mut state, action);
            drop(state);
            drop(self.store.send(&mut swap, Caller::Async));
        }
    }

    fn continuing_swap(&self, state: &mut State, progress: Option<Blob>) -> Result<Swap> {
        if state.phase != Phase::Open {
            return Err(self.lost());
        }
        let action = Action::Continue(state.lease.to_store(&self.store), progress);
        let swap = self.next_swap(state, action);
        state.continued = swap.write.record().cloned().map(Box::new);
        Ok(swap)
    }

    /// Starts the lease again. `change` gets the newest recovery point, and returns the next if it
    /// changes. It runs under the lock, so that concurrent changes build on each other.
    pub(crate) fn renew(
        self: &Arc<Self>,
        change: impl FnOnce(&Self, Option<&[u8]>) -> Result<Option<Blob>> + Send + 'static,
    ) -> Op<()> {
        let this = self.clone();
        Op::new(|caller| async move {
            let store = &this.store;
            store.refuse_fork()?;
            let swap = {
                let state = &mut *this.state.lock();
                let progress = change(&this, this.newest(state).progress())?;
                state.lease.start(store);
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
            Steps::new(history, self.claimed.attempt, self.store.settings.timer.clone()).into()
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

    pub(crate) fn has_replayed_steps(&self) -> bool {
        self.steps().read(|it| !it.history.steps.is_empty() && !it.is_behind())
    }

    /// The steps share the limit on results with the request and the caller's own recovery point.
    pub(crate) fn room_for_steps(&self) -> usize {
        let state = self.state.lock();
        let beside = [Progress::decode(self.newest(&state).progress()).own, self.claimed.request()];
        let taken = beside.into_iter().flatten().map(<[u8]>::len).sum();
        self.store.settings.limits.result.saturating_sub(taken)
    }

    pub(crate) fn store_steps(self: &Arc<Self>) -> Op<()> {
        self.renew(|this, stored| {
            let own = Progress::decode(stored).own;
            Ok(Some((*this.steps().read(|replay| Progress::encode(own, &replay.history))).into()))
        })
    }

    pub(crate) fn lost(&self) -> Error {
        let message = format!(
            "the claim on {:?} is over: it ended, its lease ran out, or it was resolved",
            self.claimed.id
        );
        Error::new(ErrorKind::ClaimLost, message)
    }
}

impl Renewable for Ownership {
    /// It does not extend the caller's own lease.
    fn renewal(&self) -> Option<Swap> {
        let mut state = self.state.lock();
        let has_time_left = state.lease.to_store(&self.store) > Some(Span::default());
        let mut swap = has_time_left.then(|| self.continuing_swap(&mut state, None).ok())??;
        self.store.encryption.encrypt(&mut swap.write);
        Some(swap)
    }

    fn backend(&self) -> &dyn Backend {
        &*self.store.backend
    }
}
