//! A swap on its way to the server, with the means to answer its caller.

use onceward_core::{Result, Swap, Swapped};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::order::Turn;
use crate::retry::Tries;

pub(crate) struct Call {
    pub(crate) swap: Swap,
    pub(crate) turn: Turn,
    pub(crate) tries: Tries,
    pub(crate) place: Option<OwnedSemaphorePermit>,
    pub(crate) reply: oneshot::Sender<Result<Swapped>>,
}

impl Call {
    pub(crate) fn answer(self, swapped: Result<Swapped>) {
        // The turn and the place are given up first, so that the caller's next write need not wait.
        drop((self.turn, self.place));
        let _ = self.reply.send(swapped);
    }
}
