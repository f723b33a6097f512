//! A reconciler's call to the store, which outlives the future that began it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use onceward_core::BoxFuture;
use parking_lot::Mutex;

use crate::state::open_claims::Parked;
use crate::state::store::StoreState;

pub(super) struct CallSlot<T>(Mutex<Option<BoxFuture<T>>>);

impl<T: 'static> CallSlot<T> {
    pub(super) fn watched_by(store: &StoreState) -> Arc<Self> {
        let slot = Arc::new(Self(Mutex::new(None)));
        if store.refuse_fork().is_ok() {
            store.open_claims.watch(Arc::<Self>::downgrade(&slot));
        }
        slot
    }

    pub(super) fn start(&self, call: impl Future<Output = T> + Send + 'static) {
        *self.0.lock() = Some(Box::pin(call));
    }

    /// `None` if there is no call, or a close has taken it back.
    pub(super) fn answer(&self) -> impl Future<Output = Option<T>> {
        poll_fn(|context| {
            let mut slot = self.0.lock();
            let Some(call) = &mut *slot else { return Poll::Ready(None) };
            let answer = ready!(call.as_mut().poll(context));
            *slot = None;
            Poll::Ready(Some(answer))
        })
    }
}

impl<T> Parked for CallSlot<T> {
    fn give_back(&self) {
        let call = self.0.lock().take();
        drop(call);
    }
}
