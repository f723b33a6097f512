//! The keys that a reconciler takes, so that no two of a process take the same.

use std::sync::{Arc, Weak};

use onceward::{Error, ErrorKind, Result, Store, internal};
use parking_lot::Mutex;

static REGISTERED: Mutex<Vec<Weak<Scope>>> = Mutex::new(Vec::new());

/// The kept requests of one webhook's sender or, without one, those of the store's other layers.
pub(super) struct Scope {
    pub(super) store: Store,
    pub(super) sender: Option<String>,
}

impl Scope {
    /// Reserves the keys until the result is dropped. A second reconciler would send them to routes
    /// that do not know them, and so use up their attempts.
    pub(super) fn register(self) -> Result<Arc<Self>> {
        let mut registered = REGISTERED.lock();
        registered.retain(|it| it.strong_count() > 0);
        let is_same = |other: Arc<Self>| {
            other.sender == self.sender && internal::is_same_store(&other.store, &self.store)
        };
        if registered.iter().filter_map(Weak::upgrade).any(is_same) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a reconciler for these keys is running already: give one reconciler the routes \
                 of both, as with Router::merge",
            ));
        }
        let scope = Arc::new(self);
        registered.push(Arc::downgrade(&scope));
        Ok(scope)
    }
}
