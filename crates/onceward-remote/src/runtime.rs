//! A thread for the driver, so that callers need no runtime and their stalls renew no lease late.

use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result, Uncertain};
use tokio::runtime::{self, Builder};

/// The thread ends when this is dropped, which may happen on that very thread.
pub(crate) struct Runtime(Option<runtime::Runtime>);

impl Runtime {
    pub(crate) fn start() -> Result<Self> {
        // Unlike a current-thread runtime, this one takes a task without a system call while busy.
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("onceward-driver").enable_all().build();
        let failed = |error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"));
        let runtime = runtime.map_err(failed)?;
        // A timer that becomes the earliest costs two system calls. With this one, no time-out does.
        runtime.spawn(async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        Ok(Self(Some(runtime)))
    }

    /// Starts `work` now. Dropping the returned future does not stop it.
    pub(crate) fn spawn<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        // Boxed, because tokio copies a future several times on its way into a task.
        let task = self.handle().spawn(Box::pin(work));
        reply_of(task)
    }

    pub(crate) fn detach(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.handle().spawn(work);
    }

    fn handle(&self) -> &runtime::Handle {
        self.0.as_ref().expect("present until dropped").handle()
    }
}

/// Waits for what a task or a channel delivers.
///
/// Tokio makes a task yield after many answers in one poll. A `.blocking()` call inside a task
/// cannot yield and would wait for ever, so these answers do not count.
pub(crate) async fn reply_of<T, E>(
    delivered: impl Future<Output = Result<Result<T>, E>>,
) -> Result<T> {
    let failed = |_| Error::new(ErrorKind::Unavailable, "the driver failed").uncertain();
    tokio::task::unconstrained(delivered).await.map_err(failed)?
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(runtime::Runtime::shutdown_background);
    }
}
