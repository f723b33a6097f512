//! Calling code that the store does not own: metrics recorders, tracing subscribers and wakers.
//!
//! Such code may run on a thread that every caller depends on, so it must neither unwind that
//! thread nor wait for it.

use std::any::Any;
use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs `callback` and discards its panic, which the process's panic hook has reported.
#[inline]
pub fn contain(callback: impl FnOnce()) {
    let outer = IN_CALLBACK.replace(true);
    drop(catch_unwind(AssertUnwindSafe(callback)));
    IN_CALLBACK.set(outer);
}

/// Whether this thread is inside [`contain`], where it must not wait for the store.
#[inline]
pub fn is_running() -> bool {
    IN_CALLBACK.get()
}

/// Runs `future` with a waker that [contains](contain) the caller's. Use it where another crate
/// does the waking, such as the timer thread that the whole process shares.
pub async fn with_contained_waker<F: Future>(future: F) -> F::Output {
    struct Contained(Waker);
    impl Wake for Contained {
        fn wake(self: Arc<Self>) {
            contain(|| self.0.wake_by_ref());
        }
    }
    let mut future = pin!(future);
    poll_fn(|context| {
        let waker = Waker::from(Arc::new(Contained(context.waker().clone())));
        future.as_mut().poll(&mut Context::from_waker(&waker))
    })
    .await
}

/// The text that was given to `panic!`.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(formatted).unwrap_or("no message")
}
