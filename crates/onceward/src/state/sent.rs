//! Encrypting swaps, sending them to the backend, and waiting for their replies.
//!
//! Renewals and commits with rows reach the backend by other calls, and encrypt their own swaps.

use std::future::poll_fn;
use std::task::{Context, Poll};

use onceward_core::{Caller, Reply, Result, Submitted, Swap, Swapped, Version};

use crate::state::store::StoreState;

/// A swap on its way. Dropping this cancels nothing.
pub(crate) struct Sent {
    version: Option<Version>,
    submitted: Submitted,
}

impl StoreState {
    #[inline]
    pub(crate) fn send(&self, swap: &mut Swap, caller: Caller) -> Sent {
        self.encryption.encrypt(&mut swap.write);
        Sent { version: version_of(swap), submitted: self.backend.swap(swap, caller) }
    }

    /// The swaps share a sync or a round trip.
    pub(crate) fn send_all(&self, mut swaps: Vec<Swap>, caller: Caller) -> Vec<Sent> {
        swaps.iter_mut().for_each(|swap| self.encryption.encrypt(&mut swap.write));
        let mut sent = Vec::with_capacity(swaps.len());
        self.backend.write(&mut swaps, caller, &mut |submitted| {
            sent.push(Sent { version: None, submitted })
        });
        sent.iter_mut().zip(&swaps).for_each(|(sent, swap)| sent.version = version_of(swap));
        sent
    }

    /// Sends a swap now, and resolves to its reply.
    pub(crate) fn swap(
        &self,
        mut swap: Swap,
        caller: Caller,
    ) -> impl Future<Output = Result<Swapped>> {
        let mut sent = self.send(&mut swap, caller);
        poll_fn(move |context| sent.poll(self, context))
    }
}

#[inline]
fn version_of(swap: &Swap) -> Option<Version> {
    swap.write.record().map(|record| record.version)
}

impl Sent {
    pub(crate) fn reply(&mut self, store: &StoreState) -> impl Future<Output = Result<Swapped>> {
        poll_fn(move |context| self.poll(store, context))
    }

    /// A backend that sends a swap again after a lost reply finds the first copy in its way, which
    /// is a success unless its lease has run out meanwhile.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        store: &StoreState,
        context: &mut Context<'_>,
    ) -> Poll<Result<Swapped>> {
        self.submitted.poll(&*store.backend, context).map_ok(|swapped| {
            if let Swapped::Refused(seen) = &swapped
                && let Some(own) =
                    seen.record.as_ref().filter(|record| Some(record.version) == self.version)
                && (!own.is_open() || own.is_held(seen.now))
            {
                return Swapped::Applied(own.written_at);
            }
            swapped
        })
    }
}

/// For a reply that stands in for a swap's.
impl From<Reply<Swapped>> for Sent {
    fn from(reply: Reply<Swapped>) -> Self {
        Self { version: None, submitted: reply.into() }
    }
}
