use std::pin::Pin;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use onceward::{Claim, Fingerprint, ManualClock, Outcome, Result};
use onceward_core::{BoxFuture, Clock, Span, Timestamp};
use onceward_engine::Config;

/// The fingerprint that tests use unless they are about fingerprints.
pub fn fingerprint() -> Fingerprint {
    Fingerprint::of("request")
}

/// The claim of a key that must be new.
#[track_caller]
pub fn claimed(outcome: Result<Outcome>) -> Claim {
    match outcome {
        Ok(Outcome::Claimed(claim)) => claim,
        other => panic!("expected Claimed, got {other:?}"),
    }
}

/// The claim of a key that must be abandoned.
#[track_caller]
pub fn recovered(outcome: Result<Outcome>) -> Claim {
    match outcome {
        Ok(Outcome::Recovered(claim)) => claim,
        other => panic!("expected Recovered, got {other:?}"),
    }
}

/// Polls once, with a waker that does nothing. The call does not stop just to let other tasks run.
pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    onceward::internal::postpone_yield(usize::MAX / 2);
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Shrinks the engine, so that a few writes wrap the journal and reads miss the cache.
pub fn small_config(config: &mut Config) {
    config.journal_bytes = 128 << 10;
    config.reserve_bytes = 512 << 10;
    config.file_bytes_max = 24 << 10;
    config.cache_bytes = 64 << 10;
    config.shards = 4;
}

/// A manual clock whose wall time can be set wrong.
pub struct SimClock {
    /// The true time.
    pub truth: ManualClock,
    wall_error_micros: AtomicI64,
}

impl Default for SimClock {
    fn default() -> Self {
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        Self { truth: ManualClock::starting_at(start), wall_error_micros: 0.into() }
    }
}

impl SimClock {
    /// Puts the wall clock this far from the true time.
    pub fn set_wall_error_hours(&self, hours: i64) {
        self.wall_error_micros.store(hours * 3_600_000_000, SeqCst);
    }
}

impl Clock for SimClock {
    fn wall(&self) -> Timestamp {
        Timestamp::from_micros(
            self.truth
                .wall()
                .as_micros()
                .saturating_add_signed(self.wall_error_micros.load(SeqCst)),
        )
    }

    fn elapsed(&self) -> Span {
        self.truth.elapsed()
    }

    fn sleep(&self, span: Span) -> BoxFuture<()> {
        self.truth.sleep(span)
    }
}

/// Prints its text if it is dropped by a panic, to say how a failed run is replayed.
pub(crate) struct OnPanic(pub(crate) String);

impl Drop for OnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}
