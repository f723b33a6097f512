//! Which key each request uses.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// 36 random-looking characters, like a UUID.
pub type Key = [u8; 36];

pub fn key(number: u64) -> Key {
    let mut rng = fastrand::Rng::with_seed(number);
    let bits = [rng.u64(..), rng.u64(..), rng.u64(..)];
    std::array::from_fn(|index| {
        b"0123456789abcdef"[(bits[index / 16] >> (index % 16 * 4) & 15) as usize]
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// Every key is new.
    Fresh,
    /// One in ten is new. The rest repeat earlier keys, the recent ones most (Zipf, s = 1).
    RetryStorm,
    /// Each repeats one of this many keys, which were completed beforehand.
    Replays(u64),
}

pub struct Keys {
    mix: Mix,
    issued: AtomicU64,
}

impl Keys {
    /// New keys are numbered from `first`.
    pub fn new(mix: Mix, first: u64) -> Self {
        Self { mix, issued: first.into() }
    }

    pub fn issued(&self) -> u64 {
        self.issued.load(Relaxed)
    }

    pub fn next(&self, rng: &mut fastrand::Rng) -> Key {
        key(match self.mix {
            Mix::Replays(count) => rng.u64(..count),
            Mix::RetryStorm if rng.u8(..10) > 0 => {
                let issued = self.issued();
                issued.saturating_sub((issued as f64).powf(rng.f64()) as u64)
            }
            Mix::Fresh | Mix::RetryStorm => self.issued.fetch_add(1, Relaxed),
        })
    }
}

/// How long results are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ttls {
    Day,
    /// Short enough that records expire as fast as they are written.
    Second,
    /// From a minute to a month, evenly over the orders of magnitude.
    Spread,
}

impl Ttls {
    pub fn of(self, key: &[u8]) -> Duration {
        let fraction = || {
            let digits = std::str::from_utf8(&key[..4]).expect("hex digits");
            f64::from(u16::from_str_radix(digits, 16).expect("hex digits")) / 65_536.0
        };
        Duration::from_secs(match self {
            Self::Day => 86_400,
            Self::Second => 1,
            Self::Spread => (60.0 * 43_200f64.powf(fraction())) as u64,
        })
    }
}
