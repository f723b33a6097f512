//! Writes that arrive while earlier ones are on their way share the next request to the server.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use crate::{Fault, Tried};

const WRITES_MAX: usize = 64;
const WRITE_BYTES_MAX: usize = 8 << 10;
/// One for the server to work on while the other travels.
const BATCHES_IN_FLIGHT: usize = 2;
/// After this a batch goes all the same, so that two that are stuck hold up no other.
const PATIENCE: Duration = Duration::from_millis(10);

/// Empty once it has left.
type Batch<W, R> = Mutex<Vec<(W, oneshot::Sender<Tried<R>>)>>;

/// Gathers writes of type `W`, whose replies are of type `R`. A lone write waits for nothing.
pub struct Batcher<W, R> {
    /// Its first writer owns it. If that one is dropped, the others are told to try again.
    open: Mutex<Weak<Batch<W, R>>>,
    places: Semaphore,
}

impl<W, R> Default for Batcher<W, R> {
    fn default() -> Self {
        Self { open: Mutex::default(), places: Semaphore::new(BATCHES_IN_FLIGHT) }
    }
}

impl<W, R> Batcher<W, R> {
    /// Whether a write of this size may join others. A larger one would only delay them.
    pub fn takes(&self, bytes: usize) -> bool {
        bytes <= WRITE_BYTES_MAX
    }

    /// Has `write` sent, by this call's `send` or another's, which gives the replies in order.
    pub async fn submit<F>(&self, write: W, send: impl FnOnce(Vec<W>) -> F) -> Tried<R>
    where
        F: Future<Output = Tried<Vec<R>>>,
    {
        let (sender, reply) = oneshot::channel();
        if let Some(batch) = self.join_or_open(write, sender) {
            // Boxed, so that the many calls that only join stay small.
            Box::pin(self.lead(batch, send)).await;
        }
        reply.await.unwrap_or_else(|_| Err(Fault::ReplyLost("it does not answer".into())))
    }

    fn join_or_open(&self, write: W, reply: oneshot::Sender<Tried<R>>) -> Option<Arc<Batch<W, R>>> {
        let mut open = self.open.lock();
        if let Some(batch) = open.upgrade()
            && let mut members = batch.lock()
            && (1..WRITES_MAX).contains(&members.len())
        {
            members.push((write, reply));
            return None;
        }
        let batch = Arc::new(Mutex::new(vec![(write, reply)]));
        *open = Arc::downgrade(&batch);
        Some(batch)
    }

    async fn lead<F>(&self, batch: Arc<Batch<W, R>>, send: impl FnOnce(Vec<W>) -> F)
    where
        F: Future<Output = Tried<Vec<R>>>,
    {
        let _place = tokio::time::timeout(PATIENCE, self.places.acquire()).await;
        let members = std::mem::take(&mut *batch.lock());
        // A write whose caller has given up must not land after that caller's next.
        let (writes, callers): (Vec<_>, Vec<_>) =
            members.into_iter().filter(|(_, caller)| !caller.is_closed()).unzip();
        match send(writes).await {
            Ok(replies) => {
                callers.into_iter().zip(replies).for_each(|(to, reply)| drop(to.send(Ok(reply))));
            }
            Err(fault) => callers.into_iter().for_each(|to| drop(to.send(Err(fault.clone())))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};
    use std::pin::{Pin, pin};
    use std::task::{Context, Poll, Waker};

    use super::*;

    /// Answers each write with all that travelled with it.
    type Echo = Batcher<usize, Vec<usize>>;

    fn submit(batcher: &Echo, write: usize) -> impl Future<Output = Tried<Vec<usize>>> {
        batcher.submit(write, |writes| ready(Ok(vec![writes.clone(); writes.len()])))
    }

    fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(Waker::noop()))
    }

    fn started<F: Future>(future: F) -> Pin<Box<F>> {
        let mut future = Box::pin(future);
        assert!(poll(future.as_mut()).is_pending());
        future
    }

    fn stuck_batches(batcher: &Echo) -> [impl Sized; BATCHES_IN_FLIGHT] {
        [0; BATCHES_IN_FLIGHT].map(|write| started(batcher.submit(write, |_| pending())))
    }

    #[tokio::test]
    async fn a_lone_write_waits_for_nothing() {
        let batcher = Echo::default();
        assert!(matches!(poll(pin!(submit(&batcher, 7))), Poll::Ready(Ok(sent)) if sent == [7]));
    }

    #[tokio::test]
    async fn writes_behind_stuck_batches_go_together_up_to_the_limit() {
        let batcher = Echo::default();
        let _stuck = stuck_batches(&batcher);
        let writes: Vec<_> = (0..=WRITES_MAX).map(|n| started(submit(&batcher, n))).collect();
        for (n, write) in writes.into_iter().enumerate() {
            let expected = if n < WRITES_MAX { 0..WRITES_MAX } else { n..n + 1 };
            assert_eq!(write.await.ok(), Some(expected.collect()));
        }
    }

    #[tokio::test]
    async fn a_write_that_was_given_up_is_not_sent() {
        let batcher = Echo::default();
        let _stuck = stuck_batches(&batcher);
        let [first, given_up, _last] = [1, 2, 3].map(|n| started(submit(&batcher, n)));
        drop(given_up);
        assert_eq!(first.await.ok(), Some(vec![1, 3]));
    }

    #[tokio::test]
    async fn those_who_joined_a_dropped_write_are_told_to_try_again() {
        let batcher = Echo::default();
        let _stuck = stuck_batches(&batcher);
        let [first, joined] = [1, 2].map(|n| started(submit(&batcher, n)));
        drop(first);
        assert!(matches!(joined.await, Err(Fault::ReplyLost(_))));
        assert_eq!(submit(&batcher, 3).await.ok(), Some(vec![3]));
    }
}
