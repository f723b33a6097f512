//! The states that a key has been through, and which of them a crash may bring back.

use std::time::SystemTime;

use onceward::Status;

use crate::model::{Key, View};

/// A key, and the row that counts its `complete_with` commits.
#[derive(Clone, Debug, Default)]
pub(super) struct State {
    pub(super) key: Key,
    pub(super) commits: u64,
    /// Where the key's last write is, if that is a success which need not be synced.
    unsynced_success: Option<Moment>,
}

/// A position in a key's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(usize);

pub(super) struct History {
    /// Each state, and whether it may have been stored.
    states: Vec<(State, bool)>,
    /// The newest state that an answer has revealed.
    answered: Moment,
    /// What `answered` was when everything was last synced.
    synced: Moment,
    /// The same as `answered`, among the states whose last write had to be synced.
    answered_after_sync: Moment,
    /// An answered success that the last power cut may have taken.
    success_at_risk: Option<Moment>,
    /// Whether the store may hold the mark that `forget` leaves, which the model does not show.
    pub(super) may_be_marked: bool,
    /// The result that was last erased.
    pub(super) erased: Option<Vec<u8>>,
}

impl Default for History {
    fn default() -> Self {
        Self::starting_with(State::default())
    }
}

impl History {
    fn starting_with(state: State) -> Self {
        Self {
            states: vec![(state, true)],
            answered: Moment(0),
            synced: Moment(0),
            answered_after_sync: Moment(0),
            success_at_risk: None,
            may_be_marked: false,
            erased: None,
        }
    }

    pub(super) fn apply<T>(&mut self, change: impl FnOnce(&mut State) -> T) -> (T, Moment) {
        let mut state = self.states.last().expect("never empty").0.clone();
        let (writes_before, expected) = (state.key.writes(), change(&mut state));
        if state.key.writes() != writes_before {
            state.unsynced_success = None;
        }
        self.states.push((state, true));
        (expected, Moment(self.states.len() - 1))
    }

    /// The last state is that of a first attempt's success, which commits no rows.
    pub(super) fn note_plain_success(&mut self) {
        let last = self.states.len() - 1;
        self.states[last].0.unsynced_success = Some(Moment(last));
    }

    pub(super) fn first_with_commits(&self, commits: u64) -> Moment {
        Moment(
            self.states.iter().position(|(state, _)| state.commits == commits).unwrap_or_default(),
        )
    }

    pub(super) fn status(&self, now: SystemTime) -> Option<Status> {
        self.states.last()?.0.key.clone().view(now).map(|view| view.status())
    }

    pub(super) fn undo_last(&mut self) {
        self.states.pop();
    }

    pub(super) fn note_answered(&mut self, moment: Moment) {
        self.answered = self.answered.max(moment);
        if self.states[moment.0].0.unsynced_success.is_none() {
            self.answered_after_sync = self.answered_after_sync.max(moment);
        }
    }

    pub(super) fn note_synced(&mut self) {
        self.synced = self.answered;
    }

    /// The call failed and said that it had certainly not committed.
    pub(super) fn note_not_committed(&mut self, moment: Moment) {
        self.states[moment.0].1 = false;
    }

    /// Relaxed mode may lose what it has not synced.
    pub(super) fn forget_unsynced(&mut self) {
        self.answered = self.synced;
    }

    /// `ClaimsSynced` may lose a success that it has not synced, but no earlier write that was answered.
    pub(super) fn forget_success(&mut self) {
        let success = self.states[self.answered.0].0.unsynced_success;
        if let Some(success) = success.filter(|&success| success > self.synced) {
            (self.answered, self.success_at_risk) = (self.answered_after_sync, Some(success));
        }
    }

    /// Checks what a reopened store shows, and starts again from there. Returns whether it has lost
    /// a success that was answered.
    pub(super) fn recover(
        &mut self,
        name: &str,
        found: (Option<View>, u64),
        (now, disk_fills): (SystemTime, bool),
    ) -> bool {
        let possible = self.states.iter().enumerate().skip(self.answered.0);
        let mut allowed = Vec::new();
        for (index, (state, _)) in
            possible.filter(|(index, (_, stored))| *stored || *index == self.answered.0)
        {
            let mut state = state.clone();
            state.key.restart(now);
            if let Some(doubt) = found.0.as_ref().filter(|it| it.status() == Status::Abandoned)
                && disk_fills
            {
                state.key.abandon_again(doubt);
            }
            allowed.push((state.key.view(now), state.commits));
            if allowed.last() == Some(&found) {
                let status = found.0.as_ref().map(View::status);
                let is_finished =
                    matches!(status, Some(Status::Completed | Status::Failed | Status::Erased));
                let may_be_marked = self.may_be_marked && !is_finished;
                let has_lost_success = self.success_at_risk > Some(Moment(index));
                state.unsynced_success = None;
                let erased = self.erased.take().filter(|_| status == Some(Status::Erased));
                *self = Self { may_be_marked, erased, ..Self::starting_with(state) };
                return has_lost_success;
            }
        }
        panic!("after recovery, key {name} is {found:?}; allowed: {allowed:?}");
    }
}
