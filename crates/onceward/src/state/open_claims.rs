use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use std::sync::Weak;

use event_listener::Event;
use onceward_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

/// Counts the claims that a graceful close waits for.
#[derive(Default)]
pub(crate) struct OpenClaims {
    count: AtomicU64,
    closing: AtomicBool,
    began_closing: Event,
    one_ended: Event,
    /// Tells reconcilers that a later attempt has ended, or that the store is closing.
    pub(crate) reconcilers_may_go_on: Event,
    parked: Mutex<Vec<Weak<dyn Parked>>>,
}

/// It may hold a claim that nobody has been given, and that nobody may be polling for.
pub(crate) trait Parked: Send + Sync {
    fn give_back(&self);
}

impl OpenClaims {
    pub(crate) fn refuse_new(&self) {
        self.closing.store(true, SeqCst);
        let parked = std::mem::take(&mut *self.parked.lock());
        parked.iter().filter_map(Weak::upgrade).for_each(|parked| parked.give_back());
        self.began_closing.notify(usize::MAX);
        self.reconcilers_may_go_on.notify(usize::MAX);
    }

    /// Resolves to `None` once the store is closing.
    pub(crate) async fn closing<T>(&self) -> Option<T> {
        loop {
            let woken = self.began_closing.listen();
            self.check().ok()?;
            woken.await;
        }
    }

    /// Has a close take back what `parked` holds, so that it need not wait for that.
    pub(crate) fn watch(&self, parked: Weak<dyn Parked>) {
        let mut all = self.parked.lock();
        all.retain(|parked| parked.strong_count() > 0);
        all.push(parked);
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
