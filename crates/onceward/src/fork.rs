//! Handles in a forked child.
//!
//! The child shares the opener's files, sockets and lock, and has none of its threads. A write or
//! a close there would damage the opener's store, and a wait would never end. So the child gets a
//! backend that refuses every call, and the real one is never dropped there.

use std::mem;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};

use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, Error, ErrorKind, Page, Record, RecordId, Reply,
    Result, Scan, Seen, Submitted, Swap, TenantName, Usage, Wait, ready,
};

use crate::store::Shared;

/// A backend that only the process which opened it can reach.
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

impl Shared {
    /// Fails in a forked child. Call it before taking a lock that another thread may have held at
    /// the fork, because that thread will never let go.
    pub(crate) fn refuse_fork(&self) -> Result<()> {
        if self.backend.is_forked() { refusal() } else { Ok(()) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.backend.is_forked() {
            mem::forget((self.backend.backend.clone(), self.admin_socket.get_mut().take()));
        }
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

    fn load(&self, _: &RecordId, _: Caller) -> Reply<Seen> {
        ready(refusal())
    }

    fn swap(&self, _: Swap, _: Caller) -> Submitted {
        ready(refusal()).into()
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

    fn close(&self) -> Reply<()> {
        ready(refusal())
    }
}
