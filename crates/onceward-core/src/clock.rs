use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use event_listener::Event;
#[cfg(unix)]
use rustix::time::ClockId;

use crate::{BoxFuture, Span, Timestamp};

/// The source of all time that decides when records expire and leases end.
pub trait Clock: Send + Sync + 'static {
    /// The calendar time, which may step either way.
    fn wall(&self) -> Timestamp;
    /// The same to within some milliseconds, where that is cheaper to read.
    fn rough_wall(&self) -> Timestamp {
        self.wall()
    }
    /// The time since some fixed point. It never steps.
    fn elapsed(&self) -> Span;
    /// Resolves once `span` has elapsed on this clock.
    fn sleep(&self, span: Span) -> BoxFuture<()>;
}

/// The operating system's clocks.
pub struct SystemClock;

impl Clock for SystemClock {
    fn wall(&self) -> Timestamp {
        SystemTime::now().into()
    }

    #[cfg(target_os = "linux")]
    fn rough_wall(&self) -> Timestamp {
        Timestamp::default() + read_clock(ClockId::RealtimeCoarse)
    }

    #[cfg(not(unix))]
    fn elapsed(&self) -> Span {
        use std::time::Instant;
        static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
        START.elapsed().into()
    }

    #[cfg(unix)]
    fn elapsed(&self) -> Span {
        // Unlike `Instant`, these go on while the machine is suspended.
        #[cfg(target_os = "linux")]
        return read_clock(ClockId::Boottime);
        #[cfg(not(target_os = "linux"))]
        read_clock(ClockId::Monotonic)
    }

    fn sleep(&self, span: Span) -> BoxFuture<()> {
        Box::pin(futures_timer::Delay::new(span.into()))
    }
}

/// Rounds up to a microsecond, as the conversion of a `Duration` does.
#[cfg(unix)]
#[inline]
fn read_clock(clock: ClockId) -> Span {
    let now = rustix::time::clock_gettime(clock);
    let seconds = u64::try_from(now.tv_sec).unwrap_or_default();
    Span::from_micros(seconds * 1_000_000 + u64::from((now.tv_nsec as u32).div_ceil(1000)))
}

/// A clock that moves only when told to, for testing TTLs and leases. Clones share one time.
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<Manual>);

#[derive(Debug)]
struct Manual {
    start: Timestamp,
    elapsed_micros: AtomicU64,
    moved: Event,
}

impl ManualClock {
    /// A clock that stands at the present time.
    pub fn new() -> Self {
        Self::starting_at(SystemTime::now())
    }

    /// A clock that stands at `time`.
    pub fn starting_at(time: SystemTime) -> Self {
        let manual = Manual { start: time.into(), elapsed_micros: 0.into(), moved: Event::new() };
        Self(Arc::new(manual))
    }

    /// Moves the clock forward, by at most 100 years a call.
    pub fn advance(&self, by: Duration) {
        let by = Span::from(by).min(Span::MAX);
        self.0.elapsed_micros.fetch_add(by.as_micros(), Ordering::SeqCst);
        self.0.moved.notify(usize::MAX);
    }

    /// The time it shows.
    pub fn now(&self) -> SystemTime {
        self.wall().into()
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for ManualClock {
    fn wall(&self) -> Timestamp {
        self.0.start + self.elapsed()
    }

    fn elapsed(&self) -> Span {
        Span::from_micros(self.0.elapsed_micros.load(Ordering::SeqCst))
    }

    fn sleep(&self, span: Span) -> BoxFuture<()> {
        let (clock, until) = (self.clone(), self.wall() + span);
        Box::pin(async move {
            loop {
                let moved = clock.0.moved.listen();
                if clock.wall() >= until {
                    return;
                }
                moved.await;
            }
        })
    }
}
