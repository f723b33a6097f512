//! What the steps of one attempt share: their replay, and a way to wait for their turns.

use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use futures_lite::future::or;
use onceward_core::callback::with_contained_waker;
use onceward_core::{Clock, Result, Span};
use parking_lot::Mutex;

use crate::claim::replay::{Replay, Turn};
use crate::codec::progress::{Ending, History, StepIndex};

pub(crate) struct Steps {
    replay: Mutex<Replay>,
    changed: Event,
    timer: Arc<dyn Clock>,
    /// When the first step was called.
    began: Duration,
}

impl Steps {
    pub(super) fn new(history: History, attempt: u32, timer: Arc<dyn Clock>) -> Self {
        let (replay, began) = (Replay::new(history, attempt).into(), timer.elapsed().into());
        Self { replay, changed: Event::new(), timer, began }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Replay) -> T) -> T {
        read(&self.replay.lock())
    }

    /// Gives `change` the replay and the time, and then has the waiting steps look again.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Replay, Duration) -> T) -> T {
        let changed = change(&mut self.replay.lock(), self.now());
        self.changed.notify(usize::MAX);
        changed
    }

    /// Waits for the step's turn, and returns what it replays. `None` means that it is to run.
    pub(crate) async fn wait_for_turn(&self, index: StepIndex) -> Result<Option<Ending>> {
        loop {
            let changed = self.changed.listen();
            let turn = self.replay.lock().turn(index, self.now())?;
            match turn {
                Turn::Run => return Ok(None),
                Turn::Replay(ending) => return Ok(Some(ending)),
                Turn::Moved => _ = self.changed.notify(usize::MAX),
                Turn::Wait(at_most) => {
                    let timer = self.timer.sleep(Span::from(at_most).min(Span::MAX));
                    or(changed, with_contained_waker(timer)).await;
                }
            }
        }
    }

    fn now(&self) -> Duration {
        Duration::from(self.timer.elapsed()).saturating_sub(self.began)
    }
}
