//! How a reconciler gives its claim to the layer inside the routes.

use std::sync::Arc;

use http::request::Parts;
use onceward::{Attempt, Claim, Store, internal};
use parking_lot::Mutex;

use crate::exchange::settings::Settings;
use crate::request::kept::KeptRequest;

/// It travels in the request's extensions. No client can put one there.
#[derive(Clone)]
pub(crate) struct Handover {
    store: Store,
    attempt: Attempt,
    claim: Arc<Mutex<Option<Claim>>>,
}

impl Handover {
    pub(crate) fn new(store: Store, claim: Claim) -> Self {
        Self { store, attempt: claim.as_attempt().clone(), claim: Mutex::new(Some(claim)).into() }
    }

    /// The one in a request, if it is meant for this layer.
    pub(super) fn find<'a>(settings: &Settings, parts: &'a Parts) -> Option<&'a Self> {
        parts.extensions.get::<Self>().filter(|it| {
            let kept = it.attempt.request().and_then(KeptRequest::decode);
            internal::is_same_store(&it.store, &settings.store)
                && kept.is_some_and(|it| settings.has_kept(&it))
        })
    }

    /// `None` if a layer has taken it.
    pub(crate) fn take(&self) -> Option<Claim> {
        self.claim.lock().take()
    }
}
