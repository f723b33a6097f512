use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use event_listener::Event;

use crate::{BoxFuture, Span, Timestamp};

/// The source of all time that decides a record's fate.
pub trait Clock: Send + Sync + 'static {
    /// The calendar time, which may step either way.
    fn wall(&self) -> Timestamp;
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

    #[cfg(not(unix))]
    fn elapsed(&self) -> Span {
        use std::time::Instant;
        static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
        START.elapsed().into()
    }

    #[cfg(unix)]
    fn elapsed(&self) -> Span {
        use rustix::time::{ClockId, clock_gettime};
        // Unlike `Instant`, these go on while the machine is suspended.
        #[cfg(target_os = "linux")]
        let now = clock_gettime(ClockId::Boottime);
        #[cfg(not(target_os = "linux"))]
        let now = clock_gettime(ClockId::Monotonic);
        Duration::try_from(now).unwrap_or_default().into()
    }

    fn sleep(&self, span: Span) -> BoxFuture<()> {
        Box::pin(futures_timer::Delay::new(span.into()))
    }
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
