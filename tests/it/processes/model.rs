//! A model of three processes and one key, in every order of their calls, deaths and changes of host.
//!
//! A close is a death here, since it lets go of the same locks. A frozen process is one whose
//! actions are not chosen for a while.

use stateright::{Checker, Model, Property};

const PROCESSES: usize = 3;
const CLAIMS: u8 = 2;

/// A rule of the design that is left out, to show that the model needs it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    RecoveryEndsEveryClaim,
    ClosedSocketCountsAsDeath,
    LockIsCheckedBeforeTheLastWrite,
    UnansweredWritesAreDropped,
    OwnWriteIsNotRecognised,
    TimeOutSendsNoRelease,
    LaterWriteIsAnsweredFirst,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
struct Token {
    process: usize,
    number: u8,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
enum Record {
    #[default]
    None,
    Open(Token),
    Abandoned(Token),
    Completed(Token),
}

/// Writes `new` if the record is `expect`.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
struct Swap {
    expect: Record,
    new: Record,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
enum Caller {
    #[default]
    Idle,
    Claiming(Token, Record),
    Owning(Token),
    Completing(Token),
    Answered(Token),
    Refused,
}

#[derive(Clone, Debug, Default, Hash, PartialEq)]
struct Process {
    is_dead: bool,
    is_connected: bool,
    /// Whether the host is to check its lock.
    is_absent: bool,
    caller: Caller,
    unanswered: Vec<Swap>,
    /// The host's answers to the first of those, on their way.
    answers: Vec<bool>,
}

#[derive(Clone, Debug, Default, Hash, PartialEq)]
struct State {
    record: Record,
    host: Option<usize>,
    claims: u8,
    processes: [Process; PROCESSES],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Claim,
    TimeOut,
    Complete,
    DropGuard,
    Die,
    // The store does the rest by itself.
    Apply,
    Answer,
    AnswerSecond,
    NoticeHangUp,
    CheckLock,
    Connect,
    TakeOver,
}

struct Design(Option<Flaw>);

impl Design {
    fn has(&self, flaw: Flaw) -> bool {
        self.0 == Some(flaw)
    }

    fn stores_actions(&self, state: &State, own: &Process) -> Vec<Action> {
        let (has_host, has_unread) =
            (state.host.is_some(), own.answers.len() < own.unanswered.len());
        let is_drained = !has_unread || self.has(Flaw::LockIsCheckedBeforeTheLastWrite);
        let seems_dead = own.is_dead || self.has(Flaw::ClosedSocketCountsAsDeath);
        let actions = [
            (Action::Apply, has_unread && (own.is_connected || own.is_dead)),
            (Action::Answer, !own.is_dead && !own.answers.is_empty()),
            (
                Action::AnswerSecond,
                own.answers.len() > 1 && self.has(Flaw::LaterWriteIsAnsweredFirst),
            ),
            (Action::NoticeHangUp, own.is_dead && own.is_connected && is_drained),
            (Action::CheckLock, has_host && own.is_absent && seems_dead),
            (Action::Connect, has_host && !own.is_dead && !own.is_connected),
            (Action::TakeOver, !has_host && !own.is_dead),
        ];
        actions
            .into_iter()
            .filter_map(|(action, is_possible)| is_possible.then_some(action))
            .collect()
    }

    fn is_at_rest(&self, state: &State) -> bool {
        state.processes.iter().all(|own| self.stores_actions(state, own).is_empty())
    }

    fn lose_host(&self, state: &mut State) {
        state.host = None;
        for own in &mut state.processes {
            if own.is_dead || self.has(Flaw::UnansweredWritesAreDropped) {
                own.unanswered.clear();
            }
            (own.is_connected, own.is_absent, own.answers) = (false, false, Vec::new());
        }
    }

    fn take_over(&self, state: &mut State, index: usize) {
        state.host = Some(index);
        state.processes.iter_mut().for_each(|own| own.is_absent = !own.is_dead);
        (state.processes[index].is_connected, state.processes[index].is_absent) = (true, false);
        if let Record::Open(token) = state.record
            && (state.processes[token.process].is_dead || self.has(Flaw::RecoveryEndsEveryClaim))
        {
            state.record = Record::Abandoned(token);
        }
    }
}

impl Model for Design {
    type State = State;
    type Action = (usize, Action);

    fn init_states(&self) -> Vec<State> {
        let mut state = State::default();
        self.take_over(&mut state, 0);
        vec![state]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Self::Action>) {
        let living = state.processes.iter().filter(|own| !own.is_dead).count();
        let may_claim =
            state.claims < CLAIMS && matches!(state.record, Record::None | Record::Abandoned(_));
        for (index, own) in state.processes.iter().enumerate() {
            let mut possible = self.stores_actions(state, own);
            possible.extend((!own.is_dead && living > 1).then_some(Action::Die));
            possible.extend(match own.caller {
                _ if own.is_dead => &[][..],
                Caller::Idle if may_claim => &[Action::Claim],
                Caller::Claiming(..) => &[Action::TimeOut],
                Caller::Owning(_) => &[Action::Complete, Action::DropGuard],
                _ => &[],
            });
            actions.extend(possible.into_iter().map(|action| (index, action)));
        }
    }

    fn next_state(&self, before: &State, (index, action): Self::Action) -> Option<State> {
        let mut state = before.clone();
        let own = &mut state.processes[index];
        let mut send = |caller, expect, new| {
            own.caller = caller;
            own.unanswered.push(Swap { expect, new });
        };
        match (action, before.processes[index].caller) {
            (Action::Claim, _) => {
                let token = Token { process: index, number: state.claims };
                send(Caller::Claiming(token, before.record), before.record, Record::Open(token));
                state.claims += 1;
            }
            (Action::TimeOut, _) if self.has(Flaw::TimeOutSendsNoRelease) => {
                own.caller = Caller::Idle
            }
            (Action::TimeOut, Caller::Claiming(token, Record::None)) => {
                send(Caller::Idle, Record::Open(token), Record::None);
            }
            (Action::TimeOut, Caller::Claiming(token, _))
            | (Action::DropGuard, Caller::Owning(token)) => {
                send(Caller::Idle, Record::Open(token), Record::Abandoned(token));
            }
            (Action::Complete, Caller::Owning(token)) => {
                send(Caller::Completing(token), Record::Open(token), Record::Completed(token));
            }
            (Action::Die, _) => {
                (own.is_dead, own.caller) = (true, Caller::Idle);
                if !own.is_connected {
                    own.unanswered.clear();
                }
                if before.host == Some(index) {
                    self.lose_host(&mut state);
                }
            }
            (Action::Apply, _) => {
                let Swap { expect, new } = own.unanswered[own.answers.len()];
                let is_own_copy = before.record == new && !self.has(Flaw::OwnWriteIsNotRecognised);
                own.answers.push(before.record == expect || is_own_copy);
                if before.record == expect {
                    state.record = new;
                }
            }
            (Action::Answer | Action::AnswerSecond, caller) => {
                let place = usize::from(action == Action::AnswerSecond);
                own.caller =
                    match (caller, own.unanswered.remove(place).new, own.answers.remove(place)) {
                        (Caller::Claiming(token, _), Record::Open(it), true) if it == token => {
                            Caller::Owning(token)
                        }
                        (Caller::Claiming(token, _), Record::Open(it), false) if it == token => {
                            Caller::Idle
                        }
                        (Caller::Completing(token), Record::Completed(_), true) => {
                            Caller::Answered(token)
                        }
                        (Caller::Completing(_), Record::Completed(_), false) => Caller::Refused,
                        _ => caller,
                    };
            }
            (Action::NoticeHangUp, _) => (own.is_connected, own.is_absent) = (false, true),
            (Action::CheckLock, _) => {
                own.is_absent = false;
                if let Record::Open(token) = before.record
                    && token.process == index
                {
                    state.record = Record::Abandoned(token);
                }
            }
            (Action::Connect, _) => (own.is_connected, own.is_absent) = (true, false),
            (Action::TakeOver, _) => self.take_over(&mut state, index),
            _ => return None,
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(
                "a live owner has its claim, and an answer its result",
                |_, state| {
                    state.processes.iter().all(|own| match own.caller {
                        Caller::Owning(token) => state.record == Record::Open(token),
                        Caller::Answered(token) => state.record == Record::Completed(token),
                        caller => caller != Caller::Refused,
                    })
                },
            ),
            Property::<Self>::always(
                "at rest, no call waits and each claim has a guard",
                |design, state| {
                    let waits = |own: &Process| {
                        matches!(own.caller, Caller::Claiming(..) | Caller::Completing(_))
                    };
                    let has_guard = match state.record {
                        Record::Open(token) => {
                            state.processes[token.process].caller == Caller::Owning(token)
                        }
                        _ => true,
                    };
                    has_guard && !state.processes.iter().any(waits) || !design.is_at_rest(state)
                },
            ),
            Property::<Self>::sometimes(
                "a takeover is answered after two hosts have died",
                |_, state| {
                    let living = Vec::from_iter(state.processes.iter().filter(|own| !own.is_dead));
                    matches!(
                        living[..],
                        [Process { caller: Caller::Answered(Token { number: 1, .. }), .. }]
                    )
                },
            ),
        ]
    }
}

#[test]
fn a_change_of_host_is_safe_in_every_order() {
    let checked = Design(None).checker().spawn_dfs().join();
    checked.assert_properties();
    println!("{} states", checked.unique_state_count());
}

#[test]
fn each_rule_of_the_design_is_needed() {
    use Flaw::*;
    for flaw in [
        RecoveryEndsEveryClaim,
        ClosedSocketCountsAsDeath,
        LockIsCheckedBeforeTheLastWrite,
        UnansweredWritesAreDropped,
        OwnWriteIsNotRecognised,
        TimeOutSendsNoRelease,
        LaterWriteIsAnsweredFirst,
    ] {
        let checker =
            Design(Some(flaw)).checker().finish_when(stateright::HasDiscoveries::AnyFailures);
        let found = checker.spawn_dfs().join().discoveries();
        assert!(found.keys().any(|property| !property.starts_with("a takeover")), "{flaw:?}");
    }
}
