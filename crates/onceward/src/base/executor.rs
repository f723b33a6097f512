//! Sharing a thread: running a future on it, leaving it to other tasks, and timers.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_timer::Delay;
use onceward_core::{Caller, Span};

/// A task yields after this many answers, since a replay needs no wait that would make it yield.
/// The call that yields waits for all other tasks to have their turn, so the turns are short.
const ANSWERS_PER_YIELD: usize = 4;

thread_local! {
    static ANSWERS_LEFT: Cell<usize> = const { Cell::new(ANSWERS_PER_YIELD) };
}

/// Counts answers that a caller is about to get, and says whether it must first yield.
#[inline]
pub(crate) fn is_yield_due(caller: Caller, answers: usize) -> bool {
    if caller == Caller::Blocking {
        return false;
    }
    let left = ANSWERS_LEFT.get().saturating_sub(answers);
    ANSWERS_LEFT.set(if left == 0 { ANSWERS_PER_YIELD } else { left });
    left == 0
}

/// Has this thread's next yield come after so many answers, which makes a test repeatable.
pub fn postpone_yield(answers: usize) {
    ANSWERS_LEFT.set(answers);
}

/// A timer in real time, for any duration.
pub(crate) fn delay(duration: Duration) -> Delay {
    Delay::new(duration.min(Span::MAX.into()))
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
