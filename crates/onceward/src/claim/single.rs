//! The driver for one claim.
//!
//! It is written as a `Future` by hand. An `async fn` would keep copies of its arguments, and with
//! a thousand callers the size of a future shows in the rate.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use onceward_core::rules::Takeover;
use onceward_core::{BoxFuture, Caller, Result};

use crate::base::executor::{block_on, is_yield_due};
use crate::base::reentry::refuse_reentry;
use crate::claim::outcome::{Answer, Outcome};
use crate::claim::pending::{PendingClaim, Todo};
use crate::claim::request::ClaimOp;
use crate::state::sent::Sent;
use crate::state::waiters::Waiter;

impl ClaimOp {
    /// Runs the call on this thread. It needs no async runtime.
    pub fn blocking(self) -> Result<Outcome> {
        block_on(self.start(Caller::Blocking, Takeover::Always))
    }

    #[inline(always)]
    pub(crate) fn start<T: From<Answer>>(self, caller: Caller, takeover: Takeover) -> ClaimCall<T> {
        match self.into_driver(caller, takeover) {
            Ok(driver) => ClaimCall::Deciding(driver),
            Err(error) => ClaimCall::answered(Err(error), caller),
        }
    }

    #[inline(always)]
    pub(crate) fn into_driver(self, caller: Caller, takeover: Takeover) -> Result<Driver> {
        refuse_reentry(caller)?;
        let waiter = Waiter::unless_zero(&self.store, self.options.wait);
        Ok(Driver { pending: self.into_pending(takeover)?, waiter, caller, stage: Stage::ToSend })
    }
}

impl IntoFuture for ClaimOp {
    type Output = Result<Outcome>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Outcome>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start(Caller::Async, Takeover::Always))
    }
}

/// Swaps until there is an answer, and waits for another owner if it may.
pub(crate) struct Driver {
    pub(crate) pending: PendingClaim,
    waiter: Option<Box<Waiter>>,
    caller: Caller,
    stage: Stage,
}

enum Stage {
    ToSend,
    Sent(Sent),
    Waiting(BoxFuture<()>),
}

impl Driver {
    /// If it is polled after an answer, it claims the key anew.
    #[inline]
    pub(crate) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Answer>> {
        loop {
            match &mut self.stage {
                Stage::ToSend => self.stage = Stage::Sent(self.send()),
                Stage::Waiting(change) => {
                    ready!(change.as_mut().poll(context));
                    self.stage = Stage::ToSend;
                }
                Stage::Sent(sent) => {
                    let reply = ready!(sent.poll(&self.pending.store, context));
                    let may_wait = self.waiter.as_ref().is_some_and(|waiter| waiter.has_time());
                    self.stage = Stage::ToSend;
                    match (self.pending.advance(reply, may_wait), &mut self.waiter) {
                        (Todo::Answer(answer), waiter) => {
                            if let Some(waiter) = waiter {
                                waiter.leave_key(answer.as_ref().is_ok_and(Answer::is_replay));
                            }
                            return Poll::Ready(answer);
                        }
                        (Todo::Wait(held), Some(waiter)) => {
                            self.stage = Stage::Waiting(waiter.wait(&held))
                        }
                        (Todo::Swap | Todo::Wait(_), _) => {}
                    }
                }
            }
        }
    }

    fn send(&mut self) -> Sent {
        if let Err(refusal) = self.pending.enter() {
            let has_waited = self.waiter.as_ref().is_some_and(|waiter| waiter.has_waited);
            return self.pending.while_closing(refusal, has_waited, self.caller);
        }
        let swap = &mut self.pending.swap();
        self.pending.store.send(swap, self.caller)
    }
}

/// A whole call: it also counts the answer, and now and then lets other tasks run before it gives it.
#[allow(clippy::large_enum_variant)]
pub(crate) enum ClaimCall<T> {
    Deciding(Driver),
    Answered { answer: Option<Result<T>>, must_yield: bool },
}

impl<T: From<Answer>> ClaimCall<T> {
    /// A claim is never held back, because its key would be in doubt if the caller were dropped then.
    #[inline]
    pub(crate) fn answered(answer: Result<Answer>, caller: Caller) -> Self {
        let is_claim = answer.as_ref().is_ok_and(|answer| answer.claim().is_some());
        Self::Answered {
            must_yield: !is_claim && is_yield_due(caller, 1),
            answer: Some(answer.map(T::from)),
        }
    }
}

impl<T: From<Answer> + Unpin> Future for ClaimCall<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Self::Deciding(driver) = &mut *self {
            let answer = ready!(driver.poll(context));
            driver.pending.count(&answer);
            *self = Self::answered(answer, driver.caller);
        }
        let Self::Answered { answer, must_yield } = &mut *self else {
            unreachable!("it was answered above")
        };
        if std::mem::take(must_yield) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(answer.take().expect("the claim was polled after its end"))
    }
}
