//! Bounds the memory of handlers that go on after their clients have left.
//!
//! A server limits its connections, and so the requests that have a client. Nothing else limits these.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a response is expected to take before any has been seen.
const FIRST_ESTIMATE_BYTES: usize = 1 << 20;
/// A handler's own state is assumed to take this much, however small its response is.
const LEAST_ESTIMATE_BYTES: usize = 16 << 10;

pub(crate) struct Background {
    handlers: AtomicUsize,
    request_bytes: AtomicUsize,
    /// The estimate rises at once to the size of a large response, and then falls slowly.
    response_estimate_bytes: AtomicUsize,
}

impl Background {
    pub(crate) fn new() -> Self {
        Self {
            handlers: 0.into(),
            request_bytes: 0.into(),
            response_estimate_bytes: FIRST_ESTIMATE_BYTES.into(),
        }
    }

    /// What these handlers hold, and what their responses are expected to take.
    pub(crate) fn bytes(&self) -> usize {
        let responses =
            self.handlers.load(Relaxed).saturating_mul(self.response_estimate_bytes.load(Relaxed));
        responses.saturating_add(self.request_bytes.load(Relaxed))
    }

    pub(crate) fn note_response(&self, bytes: usize) {
        let old = self.response_estimate_bytes.load(Relaxed);
        let new = (old - old / 64).max(bytes).max(LEAST_ESTIMATE_BYTES);
        if new != old {
            self.response_estimate_bytes.store(new, Relaxed);
        }
    }
}

/// The memory that one request would hold if its handler went on without its client.
pub struct Cost {
    pub(crate) background: Arc<Background>,
    pub(crate) request_bytes: usize,
}

impl Cost {
    /// Counts the request until the returned value is dropped.
    pub fn charge(&self) -> Charge {
        self.background.handlers.fetch_add(1, Relaxed);
        self.background.request_bytes.fetch_add(self.request_bytes, Relaxed);
        Charge(Self { background: self.background.clone(), ..*self })
    }
}

/// Counts a request against the limit for as long as it lives.
pub struct Charge(Cost);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.background.handlers.fetch_sub(1, Relaxed);
        self.0.background.request_bytes.fetch_sub(self.0.request_bytes, Relaxed);
    }
}
