use std::pin::Pin;
use std::time::Duration;

use futures_lite::future::or;
use onceward_core::callback::with_contained_waker;
use onceward_core::{Error, ErrorKind, Result};

use crate::api::store::Store;
use crate::base::executor::delay;
use crate::base::op::Op;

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
            claims.refuse_new();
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
