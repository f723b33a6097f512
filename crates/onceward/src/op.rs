//! One implementation of each call, for executors and for plain threads.

use std::cell::Cell;
use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use onceward_core::{BoxFuture, Caller, Result};

use crate::tables::refuse_reentry;

/// A call that has not started. `.await` it, or call [`blocking`](Self::blocking).
///
/// Once a write has started, dropping its future does not take it back.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct Op<T>(Box<dyn FnOnce(Caller) -> BoxFuture<Result<T>> + Send>);

impl<T: Send + 'static> Op<T> {
    pub(crate) fn new<F>(start: impl FnOnce(Caller) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        Self(Box::new(|caller| match refuse_reentry(caller) {
            Ok(()) => Box::pin(start(caller)),
            Err(error) => onceward_core::ready(Err(error)),
        }))
    }

    /// Runs the call on this thread. It needs no async runtime.
    pub fn blocking(self) -> Result<T> {
        block_on(self.start(Caller::Blocking))
    }

    pub(crate) fn start(self, caller: Caller) -> BoxFuture<Result<T>> {
        self.0(caller)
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

struct Signal {
    thread: Thread,
    woken: AtomicBool,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

thread_local! {
    /// Taken out while in use, so that a nested call makes its own and steals no wake-up.
    static SIGNAL: Cell<Option<(Arc<Signal>, Waker)>> = const { Cell::new(None) };
}

/// Parks on the thread's own futex, which costs less than a parker with a mutex and a condvar.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (signal, waker) = SIGNAL.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        let signal = Arc::new(Signal { thread: thread::current(), woken: AtomicBool::new(false) });
        (signal.clone(), signal.into())
    });
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            let _ = SIGNAL.try_with(|slot| slot.set(Some((signal, waker))));
            return value;
        }
        while !signal.woken.swap(false, Ordering::Acquire) {
            thread::park();
        }
    }
}
