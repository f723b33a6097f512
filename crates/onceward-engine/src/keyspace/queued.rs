//! The bounds on calls that wait for a worker.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use event_listener::Event;
use onceward_core::{Error, ErrorKind, Result};

use crate::base::workers::Worker;
use crate::format::hash::KeyHash;

/// New keys are refused while writes that take this much memory wait for the disk. At twice as
/// much, a kind takes only the writes that end claims, which are as many as the open claims.
const BYTES_MAX: u64 = 64 << 20;
/// A batch waits with its next part while this much of batches waits for the disk.
const BATCH_BYTES_MAX: u64 = 16 << 20;
/// About what a queued call takes in memory, beyond its record.
const CALL_BYTES: u64 = 512;

/// What a call that goes to a worker is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallKind {
    /// It is refused at the bound.
    Single,
    /// The last write of a claim.
    Ending,
    /// A part of a batch, which has waited for room.
    Batch,
}

/// A call in a worker's queue.
#[derive(Clone, Copy)]
pub(crate) struct QueuedCall {
    pub(super) hash: KeyHash,
    pub(crate) worker: Worker,
    kind: CallKind,
    bytes: u64,
}

impl QueuedCall {
    pub(crate) fn new(hash: KeyHash, worker: Worker, kind: CallKind, record_bytes: u64) -> Self {
        Self { hash, worker, kind, bytes: CALL_BYTES + record_bytes }
    }
}

/// Each has its own bound, so that large writes crowd out no replay, and batches no single call.
#[derive(Default)]
pub(crate) struct QueuedBytes {
    lookups: AtomicU64,
    writes: AtomicU64,
    batches: AtomicU64,
    batches_have_room: Event,
}

impl QueuedBytes {
    fn of(&self, call: &QueuedCall) -> &AtomicU64 {
        match (call.kind, call.worker) {
            (CallKind::Batch, _) => &self.batches,
            (_, Worker::Lookups(_)) => &self.lookups,
            _ => &self.writes,
        }
    }

    pub(super) fn add(&self, call: &QueuedCall) -> Result<()> {
        if call.kind == CallKind::Single {
            check(self.of(call), 2 * BYTES_MAX)?;
        }
        self.of(call).fetch_add(call.bytes, SeqCst);
        Ok(())
    }

    pub(super) fn remove(&self, call: &QueuedCall) {
        let left = self.of(call).fetch_sub(call.bytes, SeqCst) - call.bytes;
        if call.kind == CallKind::Batch && left < BATCH_BYTES_MAX {
            self.batches_have_room.notify(usize::MAX);
        }
    }

    #[inline]
    pub(crate) fn admit_new_key(&self) -> Result<()> {
        check(&self.writes, BYTES_MAX)
    }

    /// Resolves when that may have changed, unless a batch may go on now.
    pub(crate) fn wait_of_batches(&self) -> Option<impl Future<Output = ()> + use<>> {
        let is_full = || self.batches.load(SeqCst) >= BATCH_BYTES_MAX;
        is_full().then(|| self.batches_have_room.listen()).filter(|_| is_full())
    }
}

#[inline]
fn check(bytes: &AtomicU64, limit_bytes: u64) -> Result<()> {
    if bytes.load(SeqCst) <= limit_bytes {
        return Ok(());
    }
    let message = format!("over {} MiB of calls are waiting for the disk", limit_bytes >> 20);
    Err(Error::new(ErrorKind::Unavailable, message))
}
