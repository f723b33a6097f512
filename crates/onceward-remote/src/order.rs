//! Calls travel on different connections, so those that must not overtake each other wait here.
//!
//! An owner's write follows that owner's earlier ones, and any call on a key follows the owners'
//! writes before it. Duplicates do not wait for each other, so a storm cannot starve the owner.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use onceward_core::{Expect, RecordId, Swap, Token};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// Has no permits, and is closed when its call is over.
type Done = Arc<Semaphore>;

#[derive(Default)]
struct Last {
    by_writer: HashMap<Token, Done>,
    by_key: HashMap<RecordId, Done>,
}

#[derive(Clone, Default)]
pub(crate) struct Order(Arc<Mutex<Last>>);

/// A call's place in the order. Dropping it lets later calls go.
pub(crate) struct Turn {
    order: Order,
    after: [Option<Done>; 2],
    done: Done,
    writer: Option<Token>,
    key: Option<RecordId>,
}

impl Order {
    pub(crate) fn read(&self, id: &RecordId) -> Turn {
        self.turn(id, None, false)
    }

    pub(crate) fn write(&self, swap: &Swap) -> Turn {
        match swap.expect {
            Expect::Held(version) => self.turn(swap.write.id(), Some(version.token), true),
            _ => {
                let writer = swap.write.record().map(|record| record.version.token);
                self.turn(swap.write.id(), writer, false)
            }
        }
    }

    fn turn(&self, id: &RecordId, writer: Option<Token>, is_owner: bool) -> Turn {
        let (done, mut last) = (Arc::new(Semaphore::new(0)), self.0.lock());
        let own = writer.and_then(|writer| last.by_writer.insert(writer, done.clone()));
        let owners = if is_owner {
            last.by_key.insert(id.clone(), done.clone())
        } else {
            last.by_key.get(id).cloned()
        };
        let key = is_owner.then(|| id.clone());
        Turn { order: self.clone(), after: [own, owners], done, writer, key }
    }

    /// Resolves when the writes that are on their way now are over.
    pub(crate) fn drained(&self) -> impl Future<Output = ()> + use<> {
        let writes: Vec<Done> = self.0.lock().by_writer.values().cloned().collect();
        async move { wait_for(&writes).await }
    }
}

async fn wait_for(calls: impl IntoIterator<Item = &Done>) {
    for done in calls {
        let _closed = done.acquire().await;
    }
}

impl Turn {
    pub(crate) fn is_first(&self) -> bool {
        self.after.iter().all(Option::is_none)
    }

    pub(crate) async fn wait(&self) {
        let [own, owners] = &self.after;
        wait_for(own).await;
        wait_for(owners).await;
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        fn leave<K: Hash + Eq>(last: &mut HashMap<K, Done>, key: Option<K>, done: &Done) {
            if let Some(Entry::Occupied(entry)) = key.map(|key| last.entry(key))
                && Arc::ptr_eq(entry.get(), done)
            {
                entry.remove();
            }
        }
        let mut last = self.order.0.lock();
        leave(&mut last.by_writer, self.writer, &self.done);
        leave(&mut last.by_key, self.key.take(), &self.done);
        self.done.close();
    }
}
