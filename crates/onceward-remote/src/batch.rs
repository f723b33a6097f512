//! Writes that arrive while earlier ones are on their way share the next request to the server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::server::Lane;

const WRITES_MAX: usize = 64;
/// After this a batch goes all the same, so that those that are stuck hold up no other.
const PATIENCE: Duration = Duration::from_millis(10);

/// Empty once it has left.
type Members<W> = Arc<Mutex<Vec<W>>>;

struct Queue<W> {
    open: Members<W>,
    places: Arc<Semaphore>,
}

/// Gathers writes, lane by lane. A lone write waits for nothing.
pub(crate) struct Batcher<W> {
    lanes: Mutex<BTreeMap<Lane, Queue<W>>>,
    batches_in_flight: usize,
}

/// A batch that others may still join. Whoever holds it must send it.
pub(crate) struct Opened<W>(Queue<W>);

impl<W> Batcher<W> {
    pub(crate) fn new(batches_in_flight: usize) -> Self {
        Self { lanes: Mutex::default(), batches_in_flight }
    }

    /// Adds `write` to the lane's open batch, or else returns a new one.
    #[must_use]
    pub(crate) fn join(&self, lane: Lane, write: W) -> Option<Opened<W>> {
        let mut lanes = self.lanes.lock();
        let Queue { open, places } = lanes.entry(lane).or_insert_with(|| Queue {
            open: Members::default(),
            places: Semaphore::new(self.batches_in_flight).into(),
        });
        let mut members = open.lock();
        if (1..WRITES_MAX).contains(&members.len()) {
            members.push(write);
            return None;
        }
        drop(members);
        *open = Mutex::new(vec![write]).into();
        Some(Opened(Queue { open: open.clone(), places: places.clone() }))
    }
}

impl<W> Opened<W> {
    /// Waits for its turn. Returns its writes, and a place to hold until they are answered.
    pub(crate) async fn close(self) -> (Vec<W>, Option<OwnedSemaphorePermit>) {
        let place = tokio::time::timeout(PATIENCE, self.0.places.clone().acquire_owned()).await;
        (std::mem::take(&mut *self.0.open.lock()), place.ok().and_then(Result::ok))
    }
}

impl<W> Drop for Opened<W> {
    /// If it was never sent, its writes must neither wait for ever nor be joined by more.
    fn drop(&mut self) {
        let unsent = std::mem::take(&mut *self.0.open.lock());
        drop(unsent);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    const IN_FLIGHT: usize = 2;
    const LANE: Lane = Lane(0);

    #[tokio::test]
    async fn a_lone_write_waits_for_nothing() {
        let closing = pin!(Batcher::new(IN_FLIGHT).join(LANE, 7).unwrap().close());
        let polled = closing.poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(polled, Poll::Ready((writes, Some(_place))) if writes == [7]));
    }

    #[tokio::test]
    async fn writes_behind_stuck_batches_go_together_up_to_the_limit() {
        let (batcher, mut stuck) = (Batcher::new(IN_FLIGHT), Vec::new());
        for _ in 0..IN_FLIGHT {
            stuck.push(batcher.join(LANE, 0).unwrap().close().await);
        }
        let mut sent = Vec::new();
        for opened in (0..=WRITES_MAX).filter_map(|n| batcher.join(LANE, n)).collect::<Vec<_>>() {
            sent.push(opened.close().await.0);
        }
        assert_eq!(sent, [(0..WRITES_MAX).collect(), vec![WRITES_MAX]]);
    }

    #[tokio::test]
    async fn lanes_are_apart() {
        let batcher = Batcher::new(IN_FLIGHT);
        let [even, odd] = [0, 1].map(|n| batcher.join(Lane(n), n).unwrap());
        assert!((2..6).all(|n| batcher.join(Lane(n % 2), n).is_none()));
        assert_eq!([even.close().await.0, odd.close().await.0], [[0, 2, 4], [1, 3, 5]]);
    }

    #[tokio::test]
    async fn a_batch_that_is_dropped_drops_its_writes_and_takes_no_more() {
        let (batcher, write) = (Batcher::new(IN_FLIGHT), Arc::new(()));
        let opened = batcher.join(LANE, write.clone());
        assert!(batcher.join(LANE, write.clone()).is_none());
        drop(opened);
        assert_eq!(Arc::strong_count(&write), 1);
        assert!(batcher.join(LANE, write).is_some());
    }
}
