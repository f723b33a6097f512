//! Duplicates that wait for the owner of their key.
//!
//! Of a key's waiters, only one watches the record. When it leaves, it wakes one other, or all of
//! them if the work is finished. So a release costs one new claim, and not one for each waiter.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener};
use futures_lite::future::or;
use onceward_core::callback::with_contained_waker;
use onceward_core::{BoxFuture, Record, RecordId};
use parking_lot::Mutex;

use crate::base::executor::delay;
use crate::state::store::StoreState;

/// The others look for themselves this often, in case nobody polls the future of the one that watches.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Waiters {
    queues: Mutex<HashMap<RecordId, Queue>>,
    /// How many calls are waiting, or may yet wait.
    calls: AtomicUsize,
    dismissed: AtomicBool,
    on_dismissal: Event,
    on_last_leaving: Event,
}

#[derive(Default)]
struct Queue {
    waiters: usize,
    is_watched: bool,
    next: Arc<Event>,
}

impl Waiters {
    /// Has every waiter take a last look at its key, and resolves when all have their answer.
    pub(crate) async fn dismiss(&self) {
        self.dismissed.store(true, SeqCst);
        self.on_dismissal.notify(usize::MAX);
        loop {
            let left = self.on_last_leaving.listen();
            if self.calls.load(SeqCst) == 0 {
                return;
            }
            left.await;
        }
    }
}

/// A call that may wait, for one key at a time.
pub(crate) struct Waiter {
    store: Arc<StoreState>,
    began: Instant,
    patience: Duration,
    place: Option<Place>,
    pub(crate) has_waited: bool,
}

/// A place among the waiters of a key.
struct Place {
    id: RecordId,
    watches: bool,
}

impl Waiter {
    /// For a call that may wait this long for owners. A close lets it read its last answer.
    #[inline]
    pub(crate) fn unless_zero(store: &Arc<StoreState>, patience: Duration) -> Option<Box<Self>> {
        (!patience.is_zero()).then(|| {
            store.waiters.calls.fetch_add(1, SeqCst);
            let (store, began) = (store.clone(), Instant::now());
            Self { store, began, patience, place: None, has_waited: false }.into()
        })
    }

    pub(crate) fn has_time(&self) -> bool {
        self.began.elapsed() < self.patience && !self.store.waiters.dismissed.load(SeqCst)
    }

    /// Resolves when it is worth asking again, or when its time is over.
    pub(crate) fn wait(&mut self, held: &Record) -> BoxFuture<()> {
        self.has_waited = true;
        let dismissal = self.store.waiters.on_dismissal.listen();
        if !self.has_time() {
            return Box::pin(async {});
        }
        let left = self.patience.saturating_sub(self.began.elapsed());
        let (news, pause): (BoxFuture<()>, _) = match self.join(&held.id) {
            Some(turn) => (Box::pin(turn), delay(left.min(RECHECK_INTERVAL))),
            None => (self.store.backend.changed(held), delay(left)),
        };
        Box::pin(with_contained_waker(or(news, or(dismissal, pause))))
    }

    /// Returns what to wait for, unless it is the one that watches the record.
    fn join(&mut self, id: &RecordId) -> Option<EventListener> {
        if self.place.as_ref().is_some_and(|place| place.id != *id) {
            self.leave_key(false);
        }
        let mut queues = self.store.waiters.queues.lock();
        let queue = queues.entry(id.clone()).or_default();
        let place = self.place.get_or_insert_with(|| {
            queue.waiters += 1;
            Place { id: id.clone(), watches: false }
        });
        place.watches |= !std::mem::replace(&mut queue.is_watched, true);
        (!place.watches).then(|| queue.next.listen())
    }

    /// Stops waiting for its key. If that has a result now, all the other waiters want it.
    pub(crate) fn leave_key(&mut self, has_result: bool) {
        let Some(Place { id, watches }) = self.place.take() else { return };
        let mut queues = self.store.waiters.queues.lock();
        let Some(queue) = queues.get_mut(&id) else { return };
        queue.waiters -= 1;
        queue.is_watched &= !watches;
        if queue.waiters == 0 {
            queues.remove(&id);
        } else if has_result || !queue.is_watched {
            let next = queue.next.clone();
            drop(queues);
            next.notify(if has_result { usize::MAX } else { 1 });
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.store.refuse_fork().is_err() {
            return;
        }
        self.leave_key(false);
        if self.store.waiters.calls.fetch_sub(1, SeqCst) == 1
            && self.store.waiters.dismissed.load(SeqCst)
        {
            self.store.waiters.on_last_leaving.notify(usize::MAX);
        }
    }
}

#[cfg(test)]
impl Waiters {
    pub(crate) fn keys(&self) -> usize {
        self.queues.lock().len()
    }
}
