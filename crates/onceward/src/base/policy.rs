use std::time::Duration;

use onceward_core::{Result, Span};

/// The usage at which new keys are refused, with [`ErrorKind::QuotaExceeded`](crate::ErrorKind).
///
/// Replays and completions go on, and so do recoveries unless the open claims are at their limit.
/// The bytes in use can therefore pass the quota by one result for each unfinished key. An expired
/// record counts until it is swept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Quota(pub(crate) onceward_core::Quota);

impl Quota {
    /// A quota with no limit set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the number of keys.
    pub fn keys(mut self, keys: u64) -> Self {
        self.0.keys = Some(keys);
        self
    }

    /// Limits the bytes of keys, results, recovery points and table rows.
    pub fn bytes(mut self, bytes: u64) -> Self {
        self.0.bytes = Some(bytes);
        self
    }

    /// Limits the number of claims that are open at once.
    pub fn open_claims(mut self, open_claims: u64) -> Self {
        self.0.open_claims = Some(open_claims);
        self
    }
}

/// One tenant's overrides, for [`Store::set_policy`](crate::Store::set_policy). Whatever it
/// leaves unset comes from the store's [`Builder`](crate::Builder).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Policy {
    ttl: Option<Duration>,
    quota: Quota,
}

impl Policy {
    /// A policy that overrides nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long this tenant's results are kept.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// This tenant's quota. Set a limit to `u64::MAX` to lift the default one.
    pub fn quota(self, quota: Quota) -> Self {
        Self { quota, ..self }
    }

    pub(crate) fn over(self, defaults: Terms) -> Result<Terms> {
        let ttl = self.ttl.map_or(Ok(defaults.ttl), |ttl| Span::checked("TTL", ttl))?;
        Ok(Terms { ttl, quota: self.quota.0.or(defaults.quota) })
    }
}

/// A policy with nothing left unset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) ttl: Span,
    pub(crate) quota: onceward_core::Quota,
}
