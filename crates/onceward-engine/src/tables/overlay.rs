use std::collections::BTreeMap;

use onceward_core::{Blob, Ticket};

use crate::journal::RowWrite;

/// Row writes that are in the journal but not yet in the archive. `None` is a removal.
#[derive(Default)]
pub(crate) struct Overlay(pub(super) BTreeMap<Blob, (Option<Blob>, Ticket)>);

impl Overlay {
    pub(crate) fn apply(&mut self, writes: &[RowWrite], ticket: Ticket) {
        self.0
            .extend(writes.iter().map(|write| (write.key.clone(), (write.value.clone(), ticket))));
    }

    pub(crate) fn evict_through(&mut self, archived: Ticket) {
        self.0.retain(|_, (_, ticket)| *ticket > archived);
    }
}
