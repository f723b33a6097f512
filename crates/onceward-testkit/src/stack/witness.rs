//! The outside world, which sees each effect and each answer, and survives every crash.

use serde::{Deserialize, Serialize};

use super::KEYS;
use super::service::Script;

/// Names one effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Receipt {
    serial: u64,
    is_other_request: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    First,
    Replay,
}

/// What a run went through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Effects of any attempt.
    pub effects: u64,
    /// Effects that repeated an earlier one, after `resume` was asked for.
    pub resumed_effects: u64,
    /// Answers that were replayed.
    pub replays: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.effects += other.effects;
        self.resumed_effects += other.resumed_effects;
        self.replays += other.replays;
    }
}

#[derive(Clone, Default)]
struct Key {
    /// The newest effect, and the number of its attempt.
    effect: Option<(Receipt, u32)>,
    /// Whether its result or its step is known to be stored.
    is_answered: bool,
    step_key: Option<String>,
}

pub(super) struct Witness {
    resumes: bool,
    keys: [Key; KEYS],
    pub(super) has_second_effect: bool,
    pub(super) counts: Counts,
}

impl Witness {
    pub(super) fn new(resumes: bool) -> Self {
        Self {
            resumes,
            keys: Default::default(),
            has_second_effect: false,
            counts: Counts::default(),
        }
    }

    pub(super) fn has_effect(&self, key: usize) -> bool {
        self.keys[key].effect.is_some()
    }

    /// It does not panic, because the layer would catch that. The run checks `has_second_effect`.
    pub(super) fn note_effect(&mut self, script: &Script, attempt: u32) -> Receipt {
        let key = &mut self.keys[script.key];
        self.counts.effects += 1;
        let receipt =
            Receipt { serial: self.counts.effects, is_other_request: script.is_other_request };
        if let Some((earlier, earlier_attempt)) = key.effect.replace((receipt, attempt)) {
            let was_announced = self.resumes && attempt > earlier_attempt;
            self.has_second_effect |= !was_announced
                || key.is_answered
                || earlier.is_other_request != receipt.is_other_request;
            self.counts.resumed_effects += 1;
        }
        receipt
    }

    /// A gateway would take a step with another key for new work.
    pub(super) fn note_step_key(&mut self, key: usize, step_key: String) {
        self.has_second_effect |=
            *self.keys[key].step_key.get_or_insert(step_key.clone()) != step_key;
    }

    pub(super) fn note_step_stored(&mut self, key: usize) {
        self.keys[key].is_answered = true;
    }

    /// The key was forgotten on purpose.
    pub(super) fn forget(&mut self, key: usize) {
        self.keys[key] = Key::default();
    }

    pub(super) fn note_answer(&mut self, script: &Script, receipt: Receipt, delivery: Delivery) {
        let key = &mut self.keys[script.key];
        assert_eq!(Some(receipt), key.effect.map(|(receipt, _)| receipt), "key {}", script.key);
        assert_eq!(receipt.is_other_request, script.is_other_request, "another request's answer");
        key.is_answered = true;
        self.counts.replays += u64::from(delivery == Delivery::Replay);
    }
}
