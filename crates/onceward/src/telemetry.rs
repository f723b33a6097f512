//! What the store reports about claims.

use onceward_core::{Error, RecordId};

use crate::stats::Counted;
use crate::store::Shared;

impl Shared {
    pub(crate) fn note_claim(&self, outcome: Counted, _id: &RecordId) {
        self.counters.add(outcome);
    }

    pub(crate) fn note_result_not_stored(&self, _id: &RecordId, _error: &Error) {
        self.counters.add(Counted::ResultNotStored);
    }
}
