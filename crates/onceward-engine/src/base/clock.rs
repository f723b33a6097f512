use std::sync::Arc;

use onceward_core::{Clock, Span, Timestamp};

/// The store's time. It reads the wall clock once, at opening, so that later steps of that clock
/// expire nothing.
pub(crate) struct StoreClock {
    pub(crate) source: Arc<dyn Clock>,
    opened_at: Timestamp,
    elapsed_at_opening: Span,
}

impl StoreClock {
    pub(crate) fn new(source: Arc<dyn Clock>, not_before: Timestamp) -> Self {
        Self {
            elapsed_at_opening: source.elapsed(),
            opened_at: source.wall().max(not_before),
            source,
        }
    }

    pub(crate) fn now(&self) -> Timestamp {
        let elapsed = self.source.elapsed().as_micros();
        self.opened_at
            + Span::from_micros(elapsed.saturating_sub(self.elapsed_at_opening.as_micros()))
    }
}
