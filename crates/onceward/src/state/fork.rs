//! Handles in a forked child.
//!
//! The child shares the opener's files, sockets and lock, and has none of its threads. A write or
//! a close there would damage the opener's store, and a wait would never end. So the child gets a
//! backend that refuses every call, and the real one is never dropped there.

use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};

use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, Error, ErrorKind, IdHash, Page, Record, RecordId,
    Reply, Result, Scan, Seen, Submitted, Swap, TenantName, Usage, Wait, ready,
};

/// A backend that only the process which opened it can reach.
#[derive(Clone)]
pub(crate) struct OpenersBackend {
    backend: Arc<dyn Backend>,
    /// It compares a count of forks, which takes no system call.
    opener: forkguard::Guard,
}

impl OpenersBackend {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Result<Self> {
        let failed = |error| Error::new(ErrorKind::Io, format!("cannot watch for forks: {error}"));
        Ok(Self { backend, opener: forkguard::Guard::try_new().map_err(failed)? })
    }

    #[inline]
    pub(crate) fn refuse_fork(&self) -> Result<()> {
        if self.is_forked() { refusal() } else { Ok(()) }
    }

    #[inline]
    fn is_forked(&self) -> bool {
        // A guard reports each fork only once, so a copy is asked.
        self.opener.clone().detected_fork()
    }
}

impl Deref for OpenersBackend {
    type Target = dyn Backend;

    fn deref(&self) -> &dyn Backend {
        if self.is_forked() { &Refusing } else { &*self.backend }
    }
}

#[cold]
fn refusal<T>() -> Result<T> {
    let message =
        "the store was opened by the process that forked this one: open it after the fork";
    Err(Error::new(ErrorKind::Closed, message))
}

struct Refusing;

impl Backend for Refusing {
    fn encrypts(&self) -> bool {
        false
    }

    fn hash(&self, _: &RecordId) -> IdHash {
        IdHash(0)
    }

    fn load(&self, _: &RecordId, _: Caller) -> Reply<Seen> {
        ready(refusal())
    }

    fn write(&self, swaps: &mut [Swap], _: Caller, submitted: &mut dyn FnMut(Submitted)) {
        swaps.iter().for_each(|_| submitted(ready(refusal()).into()));
    }

    fn poll_durable(&self, _: &mut Wait, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(refusal())
    }

    fn scan(&self, _: Scan) -> Reply<Page> {
        ready(refusal())
    }

    fn changed(&self, _: &Record) -> BoxFuture<()> {
        Box::pin(async {})
    }

    fn sweep(&self) -> Reply<u64> {
        ready(refusal())
    }

    fn usage(&self, _: &TenantName) -> Reply<Usage> {
        ready(refusal())
    }

    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>> {
        ready(refusal())
    }

    fn stats(&self) -> Reply<BackendStats> {
        ready(refusal())
    }

    fn health(&self) -> Reply<()> {
        ready(refusal())
    }

    fn backup(&self, _: &std::path::Path) -> Reply<u64> {
        ready(refusal())
    }

    fn close(&self) -> Reply<()> {
        ready(refusal())
    }
}
