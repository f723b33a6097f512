use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result, Span};

/// What every shared backend's builder sets.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The store's own options.
    pub store: onceward::Builder,
    /// How long after its last renewal a claim's replica counts as dead.
    pub lease: Duration,
    /// How long a call may take, with its retries.
    pub timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            store: onceward::Store::builder(),
            lease: Duration::from_secs(10),
            timeout: Duration::from_secs(5),
        }
    }
}

impl Settings {
    pub(crate) fn checked(&self) -> Result<(Span, Timeout)> {
        let within = |what: &str, value: Duration, least: Duration| {
            if (least..=Duration::from_secs(3600)).contains(&value) {
                return Ok(value);
            }
            let message = format!("the {what} is {value:?}; it must be from {least:?} to an hour");
            Err(Error::new(ErrorKind::InvalidInput, message))
        };
        let lease = within("lease", self.lease, Duration::from_millis(100))?;
        Ok((lease.into(), Timeout(within("time-out", self.timeout, Duration::from_millis(10))?)))
    }
}

/// The time allowed for a call.
#[derive(Clone, Copy, Debug)]
pub struct Timeout(pub Duration);

impl Timeout {
    /// Half, so that a call on a dead connection gets a second try on a new one.
    pub fn for_one_try(self) -> Duration {
        self.0 / 2
    }
}
