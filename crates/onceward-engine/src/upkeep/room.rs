//! Making room in the ring and in the reserve, and giving back what a burst has left.

use onceward_core::Result;

use super::{EndedClaims, Upkeep};
use crate::journal::{Cost, Demand, Priority, Shortage};
use crate::keyspace::{Blocked, Keyspace};

impl Upkeep {
    /// Runs a write on this thread, and makes room whenever it has none. If the disk cannot give
    /// that, the write is refused.
    pub(crate) fn with_room<T>(&self, mut write: impl FnMut() -> Result<T, Blocked>) -> Result<T> {
        loop {
            match write() {
                Err(Blocked::NeedsRoom(demand)) => self.make_room(&demand)?,
                done => return done.map_err(Blocked::into_error),
            }
        }
    }

    fn make_room(&self, demand: &Demand) -> Result<()> {
        let Keyspace { journal, reserve, .. } = &*self.keyspace;
        let has_room = || match journal.shortage(demand) {
            Shortage::None => Ok(true),
            Shortage::Reserve(bytes) => reserve.grow_to(bytes).map_err(|it| journal.stop(it)),
            Shortage::Checkpoint => Ok(false),
        };
        if has_room()? {
            return Ok(());
        }
        journal.drain()?;
        let can_fit = self.take_turn(|state| {
            if journal.backlog().bytes > 0 && !has_room()? {
                self.run_checkpoint(state, EndedClaims::Skip)?;
            }
            reserve.grow_to(journal.reserve_for_only(demand.cost, demand.priority))
        })?;
        if can_fit { Ok(()) } else { Err(reserve.refusal()) }
    }

    /// Holds room for upkeep's own writes until its turn ends, and says whether there is any.
    pub(super) fn set_aside(&self, cost: Cost, priority: Priority) -> Result<bool> {
        let Keyspace { journal, reserve, .. } = &*self.keyspace;
        let has_grown = reserve.grow_to(journal.reserve_for_further(cost, priority))?;
        Ok(has_grown && journal.set_aside(cost, priority))
    }

    /// Deletes the files that readers had pinned, and takes back the reserve if the disk has room again.
    pub(crate) fn reclaim_space(&self) -> Result<()> {
        self.take_turn(|_| {
            self.keyspace.archive.delete_retired().and_then(|()| self.keyspace.reserve.refill())
        })
    }

    /// Gives back the memory and the part of the reserve that only a busy store needs.
    pub(crate) fn shrink(&self) -> Result<()> {
        let Keyspace { journal, reserve, shards, .. } = &*self.keyspace;
        self.take_turn(|state| {
            journal.shrink();
            shards.shrink();
            state.saved.shrink_to(2 * state.saved.len());
            state.moved.shrink_to_fit();
            reserve.trim(|| journal.reserve_for_further(Cost::default(), Priority::Low))
        })
    }
}
