//! What all calls to one Redis deployment share, and the reads and writes of a single key.

use std::collections::BTreeMap;
use std::sync::Arc;

use onceward_core::{Error, RecordId, Seen, Swap, Swapped};
use onceward_remote::{Lane, Tried};
use parking_lot::{Mutex, RwLock};

use crate::connection::{Connector, Slot, strange_reply};
use crate::names::Prefix;
use crate::replicas::{Answer, Waiter};
use crate::script::Script;
use crate::tolerance::Tolerance;
use crate::value::Arguments;

/// Maps the first slot of each range to the lane of the node that serves it. The map only decides
/// which writes share a pipeline, so it may be stale. While it is empty, each write goes alone.
#[derive(Default)]
pub(crate) struct Lanes(pub(crate) BTreeMap<Slot, Lane>);

pub(crate) struct Redis {
    pub(crate) connector: Arc<Connector>,
    pub(crate) waiter: Arc<Waiter>,
    pub(crate) prefix: Prefix,
    pub(crate) tolerance: Tolerance,
    /// Why the last check found that the server must get no new keys.
    pub(crate) unfit: Mutex<Option<Error>>,
    pub(crate) lanes: RwLock<Lanes>,
    /// `swap.lua` for claims and reads. A server whose memory is full refuses it only if it writes.
    admit: Script,
    /// `swap.lua` with leave to write when memory is full, so that work that was admitted can finish.
    finish: Script,
    pub(crate) held: Script,
}

impl Redis {
    pub(crate) fn new(
        connector: Arc<Connector>,
        waiter: Waiter,
        prefix: Prefix,
        tolerance: Tolerance,
    ) -> Self {
        let (admit, finish) = (Script::swap(""), Script::swap("#!lua flags=allow-oom"));
        let held = Script::new(include_str!("held.lua").into());
        let (waiter, unfit, lanes) = (waiter.into(), Mutex::default(), RwLock::default());
        Self { connector, waiter, prefix, tolerance, unfit, lanes, admit, finish, held }
    }

    pub(crate) async fn swap_alone(&self, swap: &Swap, answer: Answer) -> Tried<Swapped> {
        let (script, id) =
            (if swap.admits() { &self.admit } else { &self.finish }, swap.write.id());
        let key = (id, &*self.prefix.name(id));
        script.run(&self.connector, &self.waiter, key, Arguments::of(swap), answer).await
    }

    pub(crate) async fn read(&self, id: &RecordId, answer: Answer) -> Tried<Seen> {
        let key = (id, &*self.prefix.name(id));
        match self.admit.run(&self.connector, &self.waiter, key, Arguments::read(), answer).await? {
            Swapped::Refused(seen) => Ok(seen),
            Swapped::Applied(_) => Err(strange_reply()),
        }
    }
}
