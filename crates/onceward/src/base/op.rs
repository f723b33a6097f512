//! One implementation of each call, for executors and for plain threads.

use std::fmt;
use std::pin::Pin;

use futures_lite::future::yield_now;
use onceward_core::{BoxFuture, Caller, Result};

use crate::base::executor::{block_on, is_yield_due};
use crate::base::reentry::refuse_reentry;

/// A call that has not started. `.await` it, or call [`blocking`](Self::blocking).
///
/// Once a write has started, dropping its future does not take it back.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct Op<T>(pub(crate) Box<dyn Start<T>>);

/// A call before it knows whether it may block.
pub(crate) trait Start<T>: Send {
    fn start(self: Box<Self>, caller: Caller) -> BoxFuture<Result<T>>;
}

impl<T: Send + 'static, S, F> Start<T> for S
where
    S: FnOnce(Caller) -> F + Send,
    F: Future<Output = Result<T>> + Send + 'static,
{
    fn start(self: Box<Self>, caller: Caller) -> BoxFuture<Result<T>> {
        let started = refuse_reentry(caller).map(|()| self(caller));
        Box::pin(async move {
            let answer = started?.await;
            if is_yield_due(caller, 1) {
                yield_now().await;
            }
            answer
        })
    }
}

impl<T: Send + 'static> Op<T> {
    pub(crate) fn new<F>(start: impl FnOnce(Caller) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        Self(Box::new(start))
    }

    /// Runs the call on this thread. It needs no async runtime.
    pub fn blocking(self) -> Result<T> {
        block_on(self.start(Caller::Blocking))
    }

    pub(crate) fn start(self, caller: Caller) -> BoxFuture<Result<T>> {
        self.0.start(caller)
    }
}

impl<T: Send + 'static> IntoFuture for Op<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        self.start(Caller::Async)
    }
}

impl<T> fmt::Debug for Op<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Op").finish_non_exhaustive()
    }
}
