//! A thread for the driver, so that callers need no runtime and their stalls renew no lease late.

use onceward_core::{Error, ErrorKind, Result, Uncertain};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// The thread ends when this is dropped.
pub(crate) struct Runtime {
    pub(crate) handle: Handle,
    _running: oneshot::Sender<()>,
}

impl Runtime {
    pub(crate) fn start() -> Result<Self> {
        let start = || {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let (handle, (_running, dropped)) = (runtime.handle().clone(), oneshot::channel());
            let thread = std::thread::Builder::new().name("onceward-driver".into());
            thread.spawn(move || runtime.block_on(dropped))?;
            Ok(Self { handle, _running })
        };
        start().map_err(|error: std::io::Error| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
        })
    }

    /// Starts `work` now. Dropping the returned future does not stop it.
    pub(crate) fn spawn<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.handle.spawn(work);
        async {
            let failed = |_| Error::new(ErrorKind::Unavailable, "the driver failed").uncertain();
            task.await.map_err(failed)?
        }
    }
}
