//! The work that a request does: one call to the gateway, or steps in one of several shapes.

use std::time::Duration;

use futures_lite::future::{or, zip};
use onceward::{Attempt, Failure};
use parking_lot::Mutex;

use super::witness::{Run, Witness};

/// How a service's handler calls the gateway. It is the same in every attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    WithoutSteps,
    Sequence,
    Nested,
    Joined,
    Raced,
    /// It catches any error of the card, and charges the wallet.
    Fallback,
}

/// What happens to one call to the gateway.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Luck {
    Answered,
    Declined,
    NoConnection,
    /// The gateway acts, and its reply is lost.
    HungUp,
}

/// The luck and the duration of each call that a handler may make.
pub(super) type Calls = [(Luck, u64); 4];

pub(super) struct Work<'a> {
    pub(super) witness: &'a Mutex<Witness>,
    pub(super) run: Run,
    pub(super) attempt: &'a Attempt,
    pub(super) calls: Calls,
}

/// Waits at least once, as any call to another service does.
pub(super) async fn pause(milliseconds: u64) {
    match milliseconds {
        0 => tokio::task::yield_now().await,
        _ => tokio::time::sleep(Duration::from_millis(milliseconds)).await,
    }
}

impl Work<'_> {
    pub(super) async fn perform(&self, shape: Shape) -> Result<(), Failure> {
        let both = async |first, second| {
            self.step(first).await?;
            self.step(second).await
        };
        match shape {
            Shape::WithoutSteps => self.call((0, "all"), self.attempt.downstream_key()).await,
            Shape::Sequence => both((0, "charge"), (1, "mail")).await,
            Shape::Nested => {
                let outer = self.attempt.step("outer", async |key| {
                    both((0, "inner 1"), (1, "inner 2")).await?;
                    self.call((2, "outer"), key).await
                });
                self.noting("outer", outer.await)?;
                self.step((3, "last")).await
            }
            Shape::Joined => {
                let (a, b) = (both((0, "a 1"), (1, "a 2")), both((2, "b 1"), (3, "b 2")));
                let (a, b) = zip(a, b).await;
                a.and(b)
            }
            Shape::Raced => {
                let a = async { self.step((0, "a")).await.and(Ok("after a")) };
                let b = async { self.step((1, "b")).await.and(Ok("after b")) };
                self.step((2, or(a, b).await?)).await
            }
            Shape::Fallback => {
                if self.step((0, "card")).await.is_ok() {
                    return Ok(());
                }
                // With a wait between them, only a replay can show that one follows from the other.
                if self.calls[3].1 > 0 {
                    pause(self.calls[3].1).await;
                }
                self.step((1, "wallet")).await
            }
        }
    }

    async fn step(&self, call @ (_, name): (usize, &'static str)) -> Result<(), Failure> {
        self.noting(name, self.attempt.step(name, |key| self.call(call, key)).await)
    }

    fn noting(&self, name: &'static str, result: Result<(), Failure>) -> Result<(), Failure> {
        self.witness.lock().note_step_returned(self.run, name, result.as_ref().err());
        result
    }

    async fn call(&self, (index, name): (usize, &'static str), key: String) -> Result<(), Failure> {
        let (luck, milliseconds) = self.calls[index];
        if luck == Luck::NoConnection {
            return Err(Failure::nothing_happened("no connection"));
        }
        let has_acted = self.witness.lock().call_gateway(self.run, name, key, luck);
        pause(milliseconds).await;
        if luck != Luck::HungUp {
            self.witness.lock().note_reply(self.run, name);
        }
        match (luck, has_acted) {
            (Luck::HungUp, _) => Err("the gateway hung up".into()),
            (_, true) => Ok(()),
            (_, false) => Err(Failure::refuse("declined")),
        }
    }
}
