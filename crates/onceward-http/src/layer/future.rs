//! A request's future, which can be cancelled only until its key is claimed.

use std::fmt;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Response;
use pin_project_lite::pin_project;

use crate::exchange::background::Cost;
use crate::response::body::Body;

type Answer<E> = Result<Response<Body>, E>;

/// The future of [`Idempotency`](crate::Idempotency).
///
/// It runs in the caller's task, with its span and task-locals. Dropped after the key was claimed,
/// it moves to a task of its own: otherwise a retry could overlap a charge that is still in flight.
#[must_use = "futures do nothing unless they are polled"]
pub struct ResponseFuture<E: Send + 'static>(
    Option<Pin<Box<dyn RequestFuture<Output = Answer<E>>>>>,
);

impl<E: Send + 'static> ResponseFuture<E> {
    /// `admit` breaks with an answer, or goes on with the work that must finish.
    pub(crate) fn new<A, R>(admit: A) -> Self
    where
        A: Future<Output = ControlFlow<Answer<E>, (R, Option<Cost>)>> + Send + 'static,
        R: Future<Output = Answer<E>> + Send + 'static,
    {
        Self(Some(Box::pin(Stage::Admitting { admit })))
    }
}

impl<E: Send + 'static> Future for ResponseFuture<E> {
    type Output = Answer<E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Answer<E>> {
        // The future is taken out for the poll, so that `drop` does not spawn one that has panicked.
        let mut future = self.0.take().expect("not polled after its end");
        let polled = future.as_mut().poll(context);
        self.0 = polled.is_pending().then_some(future);
        polled
    }
}

impl<E: Send + 'static> Drop for ResponseFuture<E> {
    fn drop(&mut self) {
        if let Some(future) = self.0.take()
            && let Some(charge) = future.cost_of_finishing().map(Cost::charge)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async { drop((future.await, charge)) });
        }
    }
}

impl<E: Send + 'static> fmt::Debug for ResponseFuture<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

trait RequestFuture: Future + Send {
    /// Returns `None` while the request may still be cancelled.
    fn cost_of_finishing(&self) -> Option<&Cost>;
}

pin_project! {
    /// The stages share one allocation. Allocators are much slower above a kilobyte.
    #[project = Projected]
    enum Stage<A, R> {
        Admitting { #[pin] admit: A },
        Running { #[pin] run: R, cost: Option<Cost> },
    }
}

impl<A: Future<Output = ControlFlow<R::Output, (R, Option<Cost>)>>, R: Future> Future
    for Stage<A, R>
{
    type Output = R::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<R::Output> {
        loop {
            match self.as_mut().project() {
                Projected::Running { run, .. } => return run.poll(context),
                Projected::Admitting { admit } => match ready!(admit.poll(context)) {
                    ControlFlow::Break(answer) => return Poll::Ready(answer),
                    ControlFlow::Continue((run, cost)) => self.set(Self::Running { run, cost }),
                },
            }
        }
    }
}

impl<A: Send, R: Send> RequestFuture for Stage<A, R>
where
    Self: Future,
{
    fn cost_of_finishing(&self) -> Option<&Cost> {
        match self {
            Self::Admitting { .. } => None,
            Self::Running { cost, .. } => cost.as_ref(),
        }
    }
}
