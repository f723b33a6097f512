//! A thread for the driver, so that callers need no runtime and their stalls renew no lease late.

use onceward_core::{Error, ErrorKind, Result, Uncertain};
use tokio::runtime::{self, Builder};
use tokio::task::JoinHandle;

/// The thread ends when this is dropped, which may happen on that very thread.
pub(crate) struct Runtime(Option<runtime::Runtime>);

impl Runtime {
    pub(crate) fn start() -> Result<Self> {
        // Unlike a current-thread runtime, this one takes a task without a system call while busy.
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("onceward-driver").enable_all().build();
        let failed = |error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"));
        runtime.map(Some).map(Self).map_err(failed)
    }

    /// Starts `work` now. Dropping the returned future does not stop it.
    pub(crate) fn spawn<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.start_task(work);
        async { task.await.map_err(|_| driver_failed())? }
    }

    pub(crate) fn detach(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.start_task(work);
    }

    fn start_task<F: Future<Output: Send> + Send + 'static>(
        &self,
        work: F,
    ) -> JoinHandle<F::Output> {
        // Boxed, because tokio copies a future several times on its way into a task.
        self.0.as_ref().expect("present until dropped").spawn(Box::pin(work))
    }
}

pub(crate) fn driver_failed() -> Error {
    Error::new(ErrorKind::Unavailable, "the driver failed").uncertain()
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(runtime::Runtime::shutdown_background);
    }
}
