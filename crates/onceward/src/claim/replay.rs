//! One attempt's way through the steps of the attempts before it. It does no I/O and reads no clock.
//!
//! The steps that one handler, or one step's work, calls are *siblings*. Their events are replayed
//! in the recorded order, so that joins and races go the same way again, and no sibling runs until
//! that is done. The events inside a step count only when that step runs again.
//!
//! An error needs care. If the handler went past it to another step, it must get the same error
//! again. If it did not, the step must run again. Where steps ran side by side the history cannot
//! tell which it was, so the replay holds the error back. If the later steps are called all the
//! same, they did not depend on it.

use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result, Span};

use crate::codec::progress::{Ending, Event, History, Step, StepIndex};

/// A step that is called so soon after another's error is taken for its fallback.
const FALLBACK_GAP: Duration = Duration::from_millis(1);
/// How long the replay waits for a step to be called, beyond twice the time that took before.
const CALL_WAIT: Duration = Duration::from_secs(2);
/// The same while it holds back an error, on which that call may depend.
const HELD_ERROR_WAIT: Duration = Duration::from_millis(100);
/// A handler may be waiting for that error, so this bounds the wait. It doubles with each attempt.
const HELD_ERROR_WAIT_MAX: Duration = Duration::from_secs(1);

/// So many tries of one name that did nothing are kept apart. Later ones share the last one's place.
const EMPTY_TRIES_MAX: usize = 16;

/// How far this attempt's call of a step has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    NotCalled,
    Waiting,
    Running,
    Returned,
    Dropped,
}

#[derive(Clone, Copy, Default)]
struct Call {
    phase: Phase,
    tries: u32,
    /// Whether the step's error is to be returned again, and is no longer held back.
    replays_error: bool,
}

/// What a call is to do now.
pub(super) enum Turn {
    /// Store the history, and run the work.
    Run,
    /// Return this without running.
    Replay(Ending),
    /// Tell the other calls that the replay has moved on, and ask again.
    Moved,
    /// Ask again after a change, or after this long.
    Wait(Duration),
}

/// All times count from the attempt's first step.
pub(crate) struct Replay {
    pub(crate) history: History,
    /// One for each of the history's steps.
    calls: Vec<Call>,
    attempt: u32,
    changed_at: Duration,
    /// The step that returned last, if it ran alone and failed.
    last_error: Option<StepIndex>,
    /// Whether a step's value may be missing from the store.
    has_lost_a_write: bool,
}

impl Replay {
    pub(crate) fn new(mut history: History, attempt: u32) -> Self {
        history.drop_last_retries_that_did_nothing();
        let calls = history.steps.iter().map(Call::before).collect();
        let (changed_at, last_error) = (Duration::ZERO, None);
        Self { history, calls, attempt, changed_at, last_error, has_lost_a_write: false }
    }

    /// Whether some step's effect is unknown.
    pub(crate) fn has_open_step(&self) -> bool {
        self.has_lost_a_write || self.history.last_tries().into_iter().any(Step::is_open)
    }

    /// Whether this attempt's handler has yet to see what earlier ones did.
    pub(crate) fn is_behind(&self) -> bool {
        self.next_event(None).is_some()
    }

    /// Notes a call. `room_bytes` is what the history may take.
    pub(crate) fn call(
        &mut self,
        name: &str,
        parent: Option<StepIndex>,
        room_bytes: usize,
        now: Duration,
    ) -> Result<StepIndex> {
        if self.has_lost_a_write {
            let message = format!("the step {name:?} cannot run: an earlier one was not stored");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let index = match self.find(name)? {
            Some(index) if self.goes_on_in_place(index) => index,
            earlier => self.add(name, earlier, room_bytes)?,
        };
        if !self.has_begun(index) {
            self.history.steps[index.0].parent = parent;
        }
        if self.calls[index.0].phase == Phase::Returned {
            self.forget_event(Event::Ended(index));
            self.calls[index.0].replays_error = false;
        }
        if let Some(failed) = self.last_error.take().filter(|&failed| failed != index) {
            let is_sibling = self.step(failed).parent == self.step(index).parent;
            self.history.steps[failed.0].has_fallback |=
                is_sibling && now.saturating_sub(self.changed_at) < FALLBACK_GAP;
        }
        (self.calls[index.0].phase, self.changed_at) = (Phase::Waiting, now);
        Ok(index)
    }

    /// The step of this name that has not been called yet, or else the last that has.
    fn find(&self, name: &str) -> Result<Option<StepIndex>> {
        let mut last = None;
        for index in (0..self.calls.len()).map(StepIndex).filter(|&it| self.step(it).name == name) {
            match (self.calls[index.0].phase, &self.step(index).ending) {
                (Phase::NotCalled, _) => return Ok(Some(index)),
                (Phase::Waiting | Phase::Running, _)
                | (Phase::Returned, Some(Ending::Value(_))) => {
                    let message =
                        format!("the step {name:?} was called twice; each needs its own name");
                    return Err(Error::new(ErrorKind::InvalidInput, message));
                }
                (Phase::Returned | Phase::Dropped, _) => last = Some(index),
            }
        }
        Ok(last)
    }

    /// A loop that retries one step must not grow the history without end. But after a try that
    /// did nothing it may turn to another gateway, so a later attempt must get that error again.
    fn goes_on_in_place(&self, index: StepIndex) -> bool {
        let step = self.step(index);
        let tries = || self.history.steps.iter().filter(|it| it.name == step.name).count();
        match (self.calls[index.0].phase, &step.ending) {
            (Phase::NotCalled, _) => true,
            (phase, Some(ending)) if ending.is_final() => phase == Phase::Dropped,
            (Phase::Returned, Some(Ending::NothingHappened(_))) if tries() < EMPTY_TRIES_MAX => {
                false
            }
            _ => self.ran_alone_last(index),
        }
    }

    fn ran_alone_last(&self, index: StepIndex) -> bool {
        let events = self.events_under(self.step(index).parent);
        events.skip_while(|&event| event != Event::Began(index)).all(|event| event.step() == index)
    }

    fn add(
        &mut self,
        name: &str,
        earlier: Option<StepIndex>,
        room_bytes: usize,
    ) -> Result<StepIndex> {
        if self.history.bytes_bound() + History::STEP_BYTES_MAX + name.len() > room_bytes {
            let message = format!(
                "the step {name:?} does not fit: the steps may take {room_bytes} bytes together"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let index = StepIndex(self.calls.len());
        // The steps inside an earlier try are replayed inside this one.
        for step in
            self.history.steps.iter_mut().filter(|it| earlier.is_some() && it.parent == earlier)
        {
            step.parent = Some(index);
        }
        let follows_doubt = earlier.is_some_and(|earlier| self.step(earlier).is_open());
        self.history.steps.push(Step { name: name.into(), follows_doubt, ..Step::default() });
        self.calls.push(Call::default());
        Ok(index)
    }

    /// For a call that is waiting.
    pub(super) fn turn(&mut self, index: StepIndex, now: Duration) -> Result<Turn> {
        let parent = self.step(index).parent;
        let next = self.next_event(parent);
        let ending = self.step(index).ending.clone().filter(|_| !self.holds_back(index));
        let awaited = match (next, ending) {
            (None, None) => return Ok(self.begin(index, now)),
            (Some(next), _) if next != Event::Ended(index) => next,
            (_, Some(ending)) => return Ok(self.replay(index, ending, now)),
            (Some(own), None) => own,
        };
        let held_back = self.last_held_back(parent, awaited);
        let waited = now.saturating_sub(self.changed_at);
        let left = self.patience(awaited, held_back.is_some()).saturating_sub(waited);
        match (held_back, awaited) {
            _ if !left.is_zero() => return Ok(Turn::Wait(left)),
            (Some(failed), _) => self.calls[failed.0].replays_error = true,
            // Its future is not being polled, so the earlier handler never saw this either.
            (None, Event::Ended(_)) => self.forget_event(awaited),
            (None, Event::Began(missing)) => {
                self.calls[index.0].phase = Phase::NotCalled;
                self.stop_holding_back_dropped_steps();
                return Err(self.steps_have_changed(index, missing));
            }
        }
        self.changed_at = now;
        Ok(Turn::Moved)
    }

    fn patience(&self, awaited: Event, holds_an_error: bool) -> Duration {
        let took_before = Duration::from(self.step(awaited.step()).called_after).saturating_mul(2);
        if !holds_an_error {
            return CALL_WAIT.saturating_add(took_before);
        }
        let doubling = 2u32.saturating_pow(self.attempt.saturating_sub(2));
        HELD_ERROR_WAIT
            .saturating_add(took_before)
            .min(HELD_ERROR_WAIT_MAX.saturating_mul(doubling))
    }

    /// An error that was held back may have lost a race that it had won, and sent the handler
    /// another way. The next attempt gets it at once.
    fn stop_holding_back_dropped_steps(&mut self) {
        for index in (0..self.calls.len()).map(StepIndex) {
            self.history.steps[index.0].has_fallback |=
                self.calls[index.0].phase == Phase::Dropped && self.holds_back(index);
        }
    }

    fn steps_have_changed(&self, called: StepIndex, missing: StepIndex) -> Error {
        let begun = self.history.events.iter().filter(|event| matches!(event, Event::Began(_)));
        let number = begun.take_while(|event| event.step() != missing).count() + 1;
        let message = format!(
            "step {number} is {:?}, but was {:?} in an earlier attempt: the steps have changed",
            self.step(called).name,
            self.step(missing).name
        );
        Error::new(ErrorKind::Conflict, message)
    }

    fn begin(&mut self, index: StepIndex, now: Duration) -> Turn {
        let was_open = self.has_begun(index) && self.step(index).is_open();
        self.forget_event(Event::Ended(index));
        if !self.has_begun(index) {
            self.note_seen(Event::Began(index));
        }
        for (step, call) in self.history.steps.iter().zip(&mut self.calls) {
            if step.parent == Some(index) {
                *call = Call::before(step);
            }
        }
        let (step, call) = (&mut self.history.steps[index.0], &mut self.calls[index.0]);
        (step.ending, step.has_fallback, step.retries) = (None, false, call.tries);
        step.called_after = Span::from(now);
        step.follows_doubt |= was_open;
        *call = Call { phase: Phase::Running, tries: call.tries + 1, replays_error: true };
        Turn::Run
    }

    fn replay(&mut self, index: StepIndex, ending: Ending, now: Duration) -> Turn {
        if !self.history.events.contains(&Event::Ended(index)) {
            self.note_seen(Event::Ended(index));
        }
        let call = &mut self.calls[index.0];
        // A handler that tried again before it went past the error does so once more.
        let comes_again = !ending.is_final() && call.tries < self.history.steps[index.0].retries;
        call.phase = if comes_again { Phase::NotCalled } else { Phase::Returned };
        call.tries += 1;
        (self.changed_at, self.last_error) = (now, None);
        self.pass_over_steps_inside(index);
        Turn::Replay(ending)
    }

    /// They count as called, so that a later step of the same name does not get their results.
    fn pass_over_steps_inside(&mut self, outer: StepIndex) {
        let mut outers = vec![outer];
        while let Some(outer) = outers.pop() {
            for (index, (step, call)) in self.history.steps.iter().zip(&mut self.calls).enumerate()
            {
                if step.parent == Some(outer) && call.phase == Phase::NotCalled {
                    call.phase =
                        if step.ending.is_some() { Phase::Returned } else { Phase::Dropped };
                    outers.push(StepIndex(index));
                }
            }
        }
    }

    /// Notes what a running step's work returned, and says whether its text had room.
    pub(crate) fn end(&mut self, index: StepIndex, ending: Ending, room_bytes: usize) -> bool {
        let fits = self.history.bytes_bound() + ending.text_bytes() <= room_bytes;
        self.history.steps[index.0].ending =
            Some(if fits { ending } else { ending.without_text() });
        self.history.events.push(Event::Ended(index));
        fits
    }

    /// The handler would take the error of that write for the step's own, and might fall back to
    /// another step. So none may follow.
    pub(crate) fn note_lost_write(&mut self) {
        self.has_lost_a_write = true;
    }

    /// Notes that a step which ran has returned to the handler.
    pub(crate) fn note_return(&mut self, index: StepIndex, now: Duration) {
        self.forget_event(Event::Ended(index));
        self.calls[index.0].phase = Phase::Returned;
        self.note_seen(Event::Ended(index));
        let has_failed = !self.step(index).ending.as_ref().is_some_and(Ending::is_final);
        self.last_error = (has_failed && self.ran_alone_last(index)).then_some(index);
        self.changed_at = now;
    }

    /// Notes that a call's future is gone, whether or not it had returned.
    pub(crate) fn note_drop(&mut self, index: StepIndex, now: Duration) {
        match self.calls[index.0].phase {
            Phase::Waiting if !self.has_begun(index) => {
                self.calls[index.0].phase = Phase::NotCalled
            }
            Phase::Waiting => self.calls[index.0].phase = Phase::Dropped,
            Phase::Running => {
                self.forget_event(Event::Ended(index));
                self.calls[index.0].phase = Phase::Dropped;
            }
            Phase::NotCalled | Phase::Returned | Phase::Dropped => return,
        }
        self.changed_at = now;
    }

    /// Puts the event before the endings that are still on their way to the handler.
    fn note_seen(&mut self, event: Event) {
        let is_on_its_way =
            |it: &Event| matches!(it, Event::Ended(it) if self.calls[it.0].phase == Phase::Running);
        let events = &self.history.events;
        let place = events.len() - events.iter().rev().take_while(|it| is_on_its_way(it)).count();
        self.history.events.insert(place, event);
    }

    fn forget_event(&mut self, event: Event) {
        self.history.events.retain(|&other| other != event);
    }

    /// The first event among these siblings that this attempt has not come past.
    fn next_event(&self, parent: Option<StepIndex>) -> Option<Event> {
        self.events_under(parent).find(|&event| match (event, self.calls[event.step().0].phase) {
            (_, Phase::NotCalled) => true,
            (Event::Ended(index), Phase::Waiting) => !self.holds_back(index),
            _ => false,
        })
    }

    fn holds_back(&self, index: StepIndex) -> bool {
        let has_failed = self.step(index).ending.as_ref().is_some_and(|ending| !ending.is_final());
        has_failed && !self.calls[index.0].replays_error
    }

    fn last_held_back(&self, parent: Option<StepIndex>, before: Event) -> Option<StepIndex> {
        let ended = self.events_under(parent).take_while(|&event| event != before);
        let ended = ended.filter(|event| matches!(event, Event::Ended(_))).map(Event::step);
        ended.filter(|&it| self.calls[it.0].phase == Phase::Waiting && self.holds_back(it)).last()
    }

    fn events_under(&self, parent: Option<StepIndex>) -> impl Iterator<Item = Event> {
        let events = self.history.events.iter().copied();
        events.filter(move |event| self.step(event.step()).parent == parent)
    }

    fn has_begun(&self, index: StepIndex) -> bool {
        self.history.events.contains(&Event::Began(index))
    }

    fn step(&self, index: StepIndex) -> &Step {
        &self.history.steps[index.0]
    }
}

impl Call {
    fn before(step: &Step) -> Self {
        Self { replays_error: step.has_fallback, ..Self::default() }
    }
}
