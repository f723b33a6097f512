//! Encrypting swaps, sending them to the backend, and waiting for their replies.
//!
//! Renewals and commits with rows reach the backend by other calls, and encrypt their own swaps.

use std::future::poll_fn;
use std::task::{Context, Poll};

use onceward_core::callback::with_contained_waker;
use onceward_core::{Caller, Reply, Result, Submitted, Swap, Swapped, Version};

use crate::state::store::StoreState;

/// On a shared backend each write has a time-out, so only this many are sent at once.
const SHARED_WINDOW: usize = 1024;
/// A window also ends at this many bytes, so that other calls never queue behind much of a batch.
const WINDOW_BYTES: u64 = 8 << 20;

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

    /// Resolves when the backend has room for the next [window](Self::send_window).
    pub(crate) async fn room_for_window(&self) {
        while let Some(wait) = self.backend.room_for_batch() {
            with_contained_waker(wait).await;
        }
    }

    /// Sends the first swaps of a batch, which share a sync or a round trip, and leaves the rest.
    pub(crate) fn send_window(
        &self,
        batch: impl Iterator<Item = Swap>,
        caller: Caller,
    ) -> Vec<Sent> {
        let count_max = if self.keep_alive.is_some() { SHARED_WINDOW } else { usize::MAX };
        let capacity = batch.size_hint().1.unwrap_or_default().min(count_max);
        let (mut swaps, mut bytes) = (Vec::with_capacity(capacity), 0);
        let _ = batch.take(count_max).try_for_each(|swap| {
            bytes += swap.write.record().map_or(0, |record| record.usage().bytes);
            swaps.push(swap);
            (bytes < WINDOW_BYTES).then_some(())
        });
        for swap in &mut swaps {
            swap.has_waited_for_room = true;
            self.encryption.encrypt(&mut swap.write);
        }
        let mut sent = Vec::with_capacity(swaps.len());
        self.backend.write(&mut swaps, caller, &mut |submitted| {
            sent.push(Sent { version: None, submitted })
        });
        sent.iter_mut().zip(&swaps).for_each(|(sent, swap)| sent.version = version_of(swap));
        sent
    }

    /// Sends the swaps a window at a time, and returns their replies, up to the first error.
    pub(crate) async fn swap_all(&self, swaps: Vec<Swap>, caller: Caller) -> Result<Vec<Swapped>> {
        let (mut replies, mut unsent) = (Vec::with_capacity(swaps.len()), swaps.into_iter());
        while unsent.len() > 0 {
            self.room_for_window().await;
            for mut sent in self.send_window(unsent.by_ref(), caller) {
                replies.push(sent.reply(self).await?);
            }
        }
        Ok(replies)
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
