//! Duplicates that wait for the owner of their key.
//!
//! Of a key's waiters, only one watches the record. When it leaves, it wakes one other, or all of
//! them if the work is finished. So a release costs one new claim, and not one for each waiter.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_lite::future::or;
use futures_timer::Delay;
use onceward_core::callback::with_contained_waker;
use onceward_core::{BoxFuture, Record, RecordId};
use parking_lot::Mutex;

use crate::Store;

/// The others look for themselves this often, in case nobody polls the future of the one that watches.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Waiters {
    queues: Mutex<HashMap<RecordId, Queue>>,
    dismissed: AtomicBool,
    on_dismissal: Event,
    on_empty: Event,
}

#[derive(Default)]
struct Queue {
    waiters: usize,
    is_watched: bool,
    next: std::sync::Arc<Event>,
}

impl Waiters {
    /// Has every waiter take a last look at its key, and resolves when all have their answer.
    pub(crate) async fn dismiss(&self) {
        self.dismissed.store(true, SeqCst);
        self.on_dismissal.notify(usize::MAX);
        loop {
            let emptied = self.on_empty.listen();
            if self.queues.lock().is_empty() {
                return;
            }
            emptied.await;
        }
    }
}

/// One caller's place among the waiters of a key.
pub(super) struct Waiter {
    store: Store,
    id: RecordId,
    began: Instant,
    patience: Duration,
    watches: bool,
    /// Whether the key has a result now, which all its waiters want.
    pub(super) saw_result: bool,
}

impl Waiter {
    pub(super) fn join(store: Store, id: RecordId, patience: Duration) -> Self {
        store.0.waiters.queues.lock().entry(id.clone()).or_default().waiters += 1;
        Self { store, id, began: Instant::now(), patience, watches: false, saw_result: false }
    }

    /// Waits until it is worth asking again. Returns false at once if the time for waiting is over.
    pub(super) async fn wait(&mut self, held: &Record) -> bool {
        let waiters = &self.store.0.waiters;
        let (dismissal, left) =
            (waiters.on_dismissal.listen(), self.patience.saturating_sub(self.began.elapsed()));
        if left.is_zero() || waiters.dismissed.load(SeqCst) {
            return false;
        }
        let turn = waiters.queues.lock().get_mut(&self.id).and_then(|queue| {
            self.watches |= !std::mem::replace(&mut queue.is_watched, true);
            (!self.watches).then(|| queue.next.listen())
        });
        let (news, pause): (BoxFuture<()>, _) = match turn {
            Some(turn) => (Box::pin(turn), Delay::new(left.min(RECHECK_INTERVAL))),
            None => (self.store.0.backend.changed(held), crate::shutdown::delay(left)),
        };
        with_contained_waker(or(news, or(dismissal, pause))).await;
        true
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.store.0.refuse_fork().is_err() {
            return;
        }
        let waiters = &self.store.0.waiters;
        let mut queues = waiters.queues.lock();
        let Some(queue) = queues.get_mut(&self.id) else { return };
        queue.waiters -= 1;
        queue.is_watched &= !self.watches;
        if queue.waiters == 0 {
            queues.remove(&self.id);
            drop(queues);
            waiters.on_empty.notify(usize::MAX);
        } else if self.saw_result || !queue.is_watched {
            let next = queue.next.clone();
            drop(queues);
            next.notify(if self.saw_result { usize::MAX } else { 1 });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_takes_no_memory_once_its_last_waiter_has_left() {
        let store = Store::in_memory().unwrap();
        let id = store.tenant("shop").unwrap().id(b"key").unwrap();
        let [first, last] =
            [(); 2].map(|()| Waiter::join(store.clone(), id.clone(), Duration::MAX));
        let queues = || store.0.waiters.queues.lock().len();
        drop(first);
        assert_eq!(queues(), 1);
        drop(last);
        assert_eq!(queues(), 0);
    }
}
