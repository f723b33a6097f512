//! The outside world, which survives every crash: a gateway that deduplicates by downstream key and
//! never forgets, and an observer who knows the guarantees. It shares no code with the store.

use std::collections::{BTreeSet, HashSet};

use onceward::{Failure, FailureKind};
use serde::{Deserialize, Serialize};

use super::KEYS;
use super::handler::Luck;

/// Steps that exclude each other: the second is never sent once the first has been.
const OTHER_PATHS: [(&str, &str); 3] =
    [("wallet", "card"), ("after a", "after b"), ("after b", "after a")];

/// Names one run of a handler. It is also that run's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Run {
    serial: u64,
    key: usize,
    attempt: u32,
    pub(super) is_other_request: bool,
}

/// Which later attempts the service has asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LaterAttempts {
    None,
    AfterBeingTurnedAway,
    Any,
}

/// What the manual says that a handler's answer does to its key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    Finishes,
    Releases,
    TurnsAway,
    LeavesDoubt,
}

/// The most that the store may take a key for. A crash can always leave it in doubt instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Standing {
    /// It is new, or the store has lost what it knew.
    #[default]
    MayBeNew,
    InDoubt,
    TurnedAway,
    Finished,
}

/// What a run went through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Calls on which the gateway acted.
    pub effects: u64,
    /// Calls that the gateway knew already.
    pub deduplicated: u64,
    /// Runs of a handler as a later attempt.
    pub later_attempts: u64,
    /// Answers that were replayed.
    pub replays: u64,
    /// Keys in doubt that were found listed and counted.
    pub doubts: u64,
    /// Stores that were restored or emptied.
    pub losses: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.effects += other.effects;
        self.deduplicated += other.deduplicated;
        self.later_attempts += other.later_attempts;
        self.replays += other.replays;
        self.doubts += other.doubts;
        self.losses += other.losses;
    }
}

/// What is known of a key since it was last new.
#[derive(Clone, Default)]
struct Key {
    standing: Standing,
    /// The standing that the last run began with.
    before: Standing,
    last_run: Option<Run>,
    is_answered: bool,
    /// The steps that went to the gateway, those that have had no reply from it, and those
    /// that must not run again.
    sent: BTreeSet<&'static str>,
    open: BTreeSet<&'static str>,
    ended: BTreeSet<&'static str>,
}

#[derive(Default)]
pub(super) struct Witness {
    keys: [Key; KEYS],
    /// The downstream keys on which the gateway has acted.
    gateway: HashSet<String>,
    /// What it acted on: a key, its request and a step.
    effects: HashSet<(usize, bool, &'static str)>,
    were_ever_forgotten: [bool; KEYS],
    /// For a key that was just forgotten, the downstream keys that it must not send again.
    outdated: [HashSet<String>; KEYS],
    /// The first broken guarantee. Nothing here panics, because the layer would catch that.
    pub(super) violation: Option<String>,
    pub(super) counts: Counts,
    runs: u64,
}

impl Witness {
    fn require(&mut self, holds: bool, key: usize, what: &str) {
        if !holds {
            self.violation.get_or_insert(format!("key {key} {what}"));
        }
    }

    pub(super) fn begin_run(
        &mut self,
        (key, is_other_request): (usize, bool),
        attempt: u32,
        allowed: LaterAttempts,
    ) -> Run {
        let Key { standing, is_answered, .. } = self.keys[key];
        if attempt == 1 {
            self.require(standing == Standing::MayBeNew, key, "ran again as attempt 1");
            self.keys[key] = Key::default();
        } else {
            let is_allowed = match allowed {
                LaterAttempts::None => false,
                LaterAttempts::AfterBeingTurnedAway => standing != Standing::InDoubt,
                LaterAttempts::Any => true,
            };
            self.require(is_allowed, key, "ran again although nobody asked to resume");
            self.require(!is_answered, key, "ran again after its answer");
            self.counts.later_attempts += 1;
        }
        self.runs += 1;
        let run = Run { serial: self.runs, key, attempt, is_other_request };
        let known = &mut self.keys[key];
        (known.before, known.standing, known.last_run) = (standing, Standing::InDoubt, Some(run));
        run
    }

    pub(super) fn end_run(&mut self, run: Run, meaning: Meaning) {
        let known = &mut self.keys[run.key];
        known.standing = match meaning {
            Meaning::Finishes => Standing::Finished,
            Meaning::LeavesDoubt => Standing::InDoubt,
            _ if known.before == Standing::InDoubt => Standing::InDoubt,
            Meaning::Releases if run.attempt == 1 => Standing::MayBeNew,
            Meaning::Releases | Meaning::TurnsAway => Standing::TurnedAway,
        };
    }

    /// Returns whether the gateway has acted under this downstream key, now or before.
    pub(super) fn call_gateway(
        &mut self,
        Run { key, is_other_request, .. }: Run,
        step: &'static str,
        downstream_key: String,
        luck: Luck,
    ) -> bool {
        let known = &mut self.keys[key];
        let has_ended = known.ended.contains(step);
        let took_another_path =
            OTHER_PATHS.iter().any(|&(first, then)| then == step && known.sent.contains(first));
        known.sent.insert(step);
        known.open.insert(step);
        self.require(!has_ended, key, "ran a step again that had ended");
        self.require(!took_another_path, key, "took another path through its steps");
        let is_outdated = self.outdated[key].contains(&downstream_key);
        self.require(!is_outdated, key, "was forgotten, and kept its downstream key");

        if self.gateway.contains(&downstream_key) {
            self.counts.deduplicated += 1;
            return true;
        }
        if luck == Luck::Declined {
            return false;
        }
        let is_first = self.effects.insert((key, is_other_request, step));
        self.require(is_first || self.were_ever_forgotten[key], key, "had an effect twice");
        self.counts.effects += 1;
        self.gateway.insert(downstream_key)
    }

    pub(super) fn note_reply(&mut self, run: Run, step: &'static str) {
        self.keys[run.key].open.remove(step);
    }

    pub(super) fn note_step_returned(
        &mut self,
        run: Run,
        step: &'static str,
        error: Option<&Failure>,
    ) {
        if error.is_none_or(|error| error.kind() == FailureKind::Refused) {
            self.keys[run.key].ended.insert(step);
        }
        let has_changed =
            error.is_some_and(|error| error.to_string().contains("steps have changed"));
        self.require(!has_changed, run.key, "cannot recover, although its code is unchanged");
    }

    pub(super) fn has_open_step(&self, run: Run) -> bool {
        !self.keys[run.key].open.is_empty()
    }

    /// For an answer that is stored: a success, or any replay.
    pub(super) fn note_answer(&mut self, run: Run, is_other_request: bool, is_replay: bool) {
        let known = &mut self.keys[run.key];
        let is_the_last =
            known.last_run.is_none_or(|it| it == run && known.standing == Standing::Finished);
        known.is_answered = true;
        self.require(is_the_last, run.key, "was given an answer that did not finish it");
        self.require(run.is_other_request == is_other_request, run.key, "got another's answer");
        self.counts.replays += u64::from(is_replay);
    }

    /// Whether the store must list and count the key as in doubt.
    pub(super) fn is_in_doubt(&self, key: usize) -> bool {
        self.keys[key].standing == Standing::InDoubt
    }

    pub(super) fn note_forgotten(&mut self, key: usize) {
        (self.keys[key], self.were_ever_forgotten[key]) = (Key::default(), true);
        self.outdated[key] = self.gateway.clone();
    }

    /// Every TTL has run out.
    pub(super) fn note_months_passed(&mut self) {
        self.outdated = Default::default();
        for key in self.keys.iter_mut().filter(|key| key.standing != Standing::InDoubt) {
            *key = Key::default();
        }
    }

    /// The store was restored from a backup, or emptied.
    pub(super) fn note_loss(&mut self) {
        (self.keys, self.outdated) = Default::default();
        self.counts.losses += 1;
    }
}
