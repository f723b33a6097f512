//! Keeps the driver's thread awake for a moment after it has answered a lone caller.
//!
//! One that works through a queue writes again at once, and to wake a sleeping core for that can
//! cost as much as a round trip to the server.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use onceward_core::Swap;
use parking_lot::Mutex;

/// Time for the caller's thread to wake, and to come back.
const WINDOW: Duration = Duration::from_micros(200);
/// Where lingering never pays, one write in this many finds that out.
const SKIPS_MAX: u32 = 255;

/// What a caller does after an answer. The two take unlike times, so they are learnt apart.
#[derive(Clone, Copy)]
pub(crate) enum Pause {
    ForItsWork,
    ForTheNextKey,
}

impl Pause {
    pub(crate) fn after(swap: &Swap) -> Self {
        if swap.admits() { Self::ForItsWork } else { Self::ForTheNextKey }
    }
}

#[derive(Default)]
pub(crate) struct Linger {
    sent: AtomicU64,
    answered: AtomicU64,
    backoffs: Mutex<[Backoff; 2]>,
}

impl Linger {
    /// Counts a batch as on its way for as long as `trip` takes.
    pub(crate) async fn during<T>(&self, trip: impl Future<Output = T>) -> T {
        self.sent.fetch_add(1, Relaxed);
        let reply = trip.await;
        self.answered.fetch_add(1, Relaxed);
        reply
    }

    /// Polls until the next batch, unless one is on its way or this has not paid of late.
    pub(crate) async fn through(&self, pause: Pause) {
        let sent = self.sent.load(Relaxed);
        if sent != self.answered.load(Relaxed) || self.backoffs.lock()[pause as usize].skips() {
            return;
        }
        let (began, is_idle) = (Instant::now(), || self.sent.load(Relaxed) == sent);
        while is_idle() && began.elapsed() < WINDOW {
            // The caller may need this very core.
            std::thread::yield_now();
            tokio::task::yield_now().await;
        }
        // On a busy machine the core comes back late, where a sleeper would have been woken at once.
        let paid = !is_idle() && began.elapsed() < 2 * WINDOW;
        self.backoffs.lock()[pause as usize].learn(paid);
    }
}

#[derive(Default)]
struct Backoff {
    skips_left: u32,
    skips_after_a_miss: u32,
}

impl Backoff {
    fn skips(&mut self) -> bool {
        self.skips_left.checked_sub(1).map(|left| self.skips_left = left).is_some()
    }

    fn learn(&mut self, paid: bool) {
        if paid {
            self.skips_after_a_miss /= 2;
        } else {
            self.skips_left = self.skips_after_a_miss;
            self.skips_after_a_miss = SKIPS_MAX.min(2 * self.skips_after_a_miss + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    fn lingers_in(writes: u32, backoff: &mut Backoff, pays: impl Fn(u32) -> bool) -> u32 {
        let mut lingers = 0;
        for write in 0..writes {
            if !backoff.skips() {
                backoff.learn(pays(write));
                lingers += 1;
            }
        }
        lingers
    }

    #[test]
    fn a_caller_that_pauses_costs_one_linger_in_256_writes() {
        let mut backoff = Backoff::default();
        assert_eq!(lingers_in(255, &mut backoff, |_| false), 8);
        assert_eq!(lingers_in(2560, &mut backoff, |_| false), 10);
    }

    #[test]
    fn a_rare_miss_skips_nothing() {
        assert_eq!(lingers_in(1000, &mut Backoff::default(), |write| write % 10 != 0), 1000);
    }

    #[test]
    fn it_starts_again_once_it_pays() {
        let mut backoff = Backoff::default();
        lingers_in(10_000, &mut backoff, |_| false);
        assert!(lingers_in(1000, &mut backoff, |_| true) >= 1000 - SKIPS_MAX);
    }

    #[tokio::test]
    async fn it_ends_when_nothing_comes_and_each_pause_learns_for_itself() {
        let linger = Linger::default();
        linger.through(Pause::ForItsWork).await;
        let learnt = linger.backoffs.lock().each_ref().map(|backoff| backoff.skips_after_a_miss);
        assert_eq!(learnt, [1, 0]);
    }

    #[test]
    fn it_does_not_start_while_a_batch_is_on_its_way() {
        let (linger, context) = (Linger::default(), &mut Context::from_waker(Waker::noop()));
        let mut trip = pin!(linger.during(std::future::pending::<()>()));
        assert!(trip.as_mut().poll(context).is_pending());
        assert!(pin!(linger.through(Pause::ForItsWork)).poll(context).is_ready());
    }
}
