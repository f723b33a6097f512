use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use event_listener::Event;
use futures_lite::future::or;
use futures_timer::Delay;
use onceward_core::callback::with_contained_waker;
use onceward_core::{Error, ErrorKind, Result, Span};

use crate::{Op, Store};

/// How long waiting duplicates get to read their key's last state. Their futures may not be polled.
const DISMISSAL_WAIT: Duration = Duration::from_secs(2);

/// A graceful close that has not started. See [`Store::close`].
///
/// # Errors
/// [`ErrorKind::TimedOut`] if claims were still open at the time-out. The store is closed all the
/// same, and their next owners get [`Outcome::Recovered`](crate::Outcome::Recovered).
#[derive(Debug)]
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct CloseOp {
    store: Store,
    timeout: Duration,
}

impl CloseOp {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, timeout: Duration::from_secs(30) }
    }

    /// How long to wait for open claims. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs the call on this thread.
    pub fn blocking(self) -> Result<()> {
        self.into_op().blocking()
    }

    fn into_op(self) -> Op<()> {
        Op::new(move |_| async move {
            self.store.0.refuse_fork()?;
            let claims = &self.store.0.open_claims;
            claims.closing.store(true, SeqCst);
            let timed_out = async {
                delay(self.timeout).await;
                claims.count()
            };
            let left = with_contained_waker(or(claims.none_left(), timed_out)).await;
            with_contained_waker(or(self.store.0.waiters.dismiss(), delay(DISMISSAL_WAIT))).await;
            *self.store.0.admin_socket.lock() = None;
            self.store.0.backend.close().await?;
            if left > 0 {
                let message = format!(
                    "the store closed after {:?} with {left} claims still open",
                    self.timeout
                );
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            Ok(())
        })
    }
}

impl IntoFuture for CloseOp {
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        self.into_op().into_future()
    }
}

/// A timer in real time, for any duration.
pub(crate) fn delay(duration: Duration) -> Delay {
    Delay::new(duration.min(Span::MAX.into()))
}

/// Counts the claims that a graceful close waits for.
#[derive(Default)]
pub(crate) struct OpenClaims {
    count: AtomicU64,
    closing: AtomicBool,
    one_ended: Event,
}

impl OpenClaims {
    pub(crate) fn check(&self) -> Result<()> {
        if self.closing.load(SeqCst) {
            return Err(Error::new(ErrorKind::Closed, "the store is closed to new claims"));
        }
        Ok(())
    }

    /// Counts a claim that is being made. Call [`leave`](Self::leave) when it is over.
    pub(crate) fn enter(&self) -> Result<()> {
        // Before counting too, so that refused callers cannot keep a close waiting.
        self.check()?;
        self.count.fetch_add(1, SeqCst);
        self.check().inspect_err(|_| self.leave())
    }

    pub(crate) fn leave(&self) {
        self.count.fetch_sub(1, SeqCst);
        if self.closing.load(SeqCst) {
            self.one_ended.notify(usize::MAX);
        }
    }

    fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// Resolves to zero, the number that is left.
    async fn none_left(&self) -> u64 {
        loop {
            let woken = self.one_ended.listen();
            if self.count() == 0 {
                return 0;
            }
            woken.await;
        }
    }
}
