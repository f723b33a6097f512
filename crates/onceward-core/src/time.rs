use std::ops::Add;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Microseconds since the Unix epoch, on a backend's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(u64);

impl Timestamp {
    /// Later than any reading of a clock.
    pub const NEVER: Self = Self(u64::MAX);

    /// From microseconds since the epoch.
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// Microseconds since the epoch.
    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// The time from `earlier` to `self`, or zero.
    pub fn since(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Span> for Timestamp {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0) + Span::from(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        SystemTime::UNIX_EPOCH + Duration::from_micros(time.0)
    }
}

/// A length of time in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span(u64);

impl Span {
    /// The longest TTL or lease: 100 years. Redis scripts count exactly only up to the year 2255.
    /// A key in doubt that is kept for this long counts as kept until it is settled.
    pub const MAX: Self = Self(36_525 * 86_400 * 1_000_000);

    /// Checks a caller's TTL or lease. `what` names it in the error.
    #[inline]
    pub fn checked(what: &str, duration: Duration) -> Result<Self> {
        let span = Self::from(duration);
        if span.0 == 0 || span > Self::MAX {
            let message =
                format!("the {what} is {duration:?}; it must be above zero and at most 100 years");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(span)
    }

    /// From microseconds.
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// In microseconds.
    pub const fn as_micros(self) -> u64 {
        self.0
    }
}

impl From<Duration> for Span {
    /// Rounds up, so that nothing is kept for less time than was asked.
    fn from(duration: Duration) -> Self {
        let micros = u64::from(duration.subsec_nanos().div_ceil(1000));
        Self(duration.as_secs().saturating_mul(1_000_000).saturating_add(micros))
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Duration::from_micros(span.0)
    }
}
