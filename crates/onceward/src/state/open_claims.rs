use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use event_listener::Event;
use onceward_core::{Error, ErrorKind, Result};

/// Counts the claims that a graceful close waits for.
#[derive(Default)]
pub(crate) struct OpenClaims {
    count: AtomicU64,
    closing: AtomicBool,
    one_ended: Event,
}

impl OpenClaims {
    pub(crate) fn refuse_new(&self) {
        self.closing.store(true, SeqCst);
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.closing.load(SeqCst) {
            return Err(Error::new(ErrorKind::Closed, "the store is closed to new claims"));
        }
        Ok(())
    }

    /// Counts a claim that is being made. Call [`leave`](Self::leave) when it is over.
    #[inline]
    pub(crate) fn enter(&self) -> Result<()> {
        // Before counting too, so that refused callers cannot keep a close waiting.
        self.check()?;
        self.count.fetch_add(1, SeqCst);
        self.check().inspect_err(|_| self.leave())
    }

    #[inline]
    pub(crate) fn leave(&self) {
        self.count.fetch_sub(1, SeqCst);
        if self.closing.load(SeqCst) {
            self.one_ended.notify(usize::MAX);
        }
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// Resolves to zero, the number that is left.
    pub(crate) async fn none_left(&self) -> u64 {
        loop {
            let woken = self.one_ended.listen();
            if self.count() == 0 {
                return 0;
            }
            woken.await;
        }
    }
}
