//! What an answer waits for, and the callers that wait.

use std::collections::VecDeque;
use std::task::Waker;

use onceward_core::{Ticket, Wait};

/// Counts the groups since the store was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupNumber(pub(super) u64);

/// How far a group must have come before an entry in it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Written = 0,
    Synced = 1,
}

impl GroupNumber {
    pub(super) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// Tickets sort by their groups, and the default one is for a group that is written already.
    pub(crate) fn ticket(self, stage: Stage) -> Ticket {
        Ticket(self.0 << 1 | stage as u64)
    }

    pub(super) fn of(ticket: Ticket) -> (Self, Stage) {
        (Self(ticket.0 >> 1), if ticket.0 & 1 == 0 { Stage::Written } else { Stage::Synced })
    }
}

/// The callers that wait for one stage, in a list for each group, and the oldest group first.
#[derive(Default)]
pub(super) struct Waiters {
    groups: VecDeque<(GroupNumber, Vec<Waker>)>,
    /// The memory of an earlier list, for the next.
    pub(super) spare: Vec<Waker>,
}

impl Waiters {
    #[inline]
    pub(super) fn add(&mut self, group: GroupNumber, wait: &mut Wait, waker: &Waker) {
        let wakers = match self.groups.back_mut() {
            Some((newest, wakers)) if *newest == group => wakers,
            _ => self.list_of(group),
        };
        let known = wait.waker_index.and_then(|index| wakers.get(index as usize));
        // An old waker stays in the list, because dropping it could run any code under the lock.
        if !known.is_some_and(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
            wait.waker_index = Some(wakers.len() as u32 - 1);
        }
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.groups.iter().map(|(_, wakers)| wakers.len()).sum()
    }

    fn list_of(&mut self, group: GroupNumber) -> &mut Vec<Waker> {
        let place = self.groups.iter().take_while(|(other, _)| *other < group).count();
        if self.groups.get(place).is_none_or(|(other, _)| *other != group) {
            self.groups.insert(place, (group, std::mem::take(&mut self.spare)));
        }
        &mut self.groups[place].1
    }

    /// Takes the oldest list, if its group is not after `last`.
    pub(super) fn take_through(&mut self, last: GroupNumber) -> Option<Vec<Waker>> {
        self.groups.front().filter(|(group, _)| *group <= last)?;
        self.groups.pop_front().map(|(_, wakers)| wakers)
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Waker> {
        self.groups.drain(..).flat_map(|(_, wakers)| wakers)
    }
}
