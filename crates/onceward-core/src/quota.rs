use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// What a tenant, or a whole store, holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Records that have not been swept.
    pub keys: u64,
    /// Bytes of keys, results, progress and table rows.
    pub bytes: u64,
    /// Open claims.
    pub open_claims: u64,
    /// Records that are stored as abandoned.
    pub abandoned: u64,
}

impl Usage {
    /// Counts `new` in place of `old`.
    #[inline]
    pub fn replace(&mut self, old: Self, new: Self) {
        let replace =
            |count: &mut u64, old, new| *count = count.wrapping_add(new).saturating_sub(old);
        replace(&mut self.keys, old.keys, new.keys);
        replace(&mut self.bytes, old.bytes, new.bytes);
        replace(&mut self.open_claims, old.open_claims, new.open_claims);
        replace(&mut self.abandoned, old.abandoned, new.abandoned);
    }
}

impl AddAssign for Usage {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.keys = self.keys.saturating_add(other.keys);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.open_claims = self.open_claims.saturating_add(other.open_claims);
        self.abandoned = self.abandoned.saturating_add(other.abandoned);
    }
}

impl SubAssign for Usage {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.keys = self.keys.saturating_sub(other.keys);
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.open_claims = self.open_claims.saturating_sub(other.open_claims);
        self.abandoned = self.abandoned.saturating_sub(other.abandoned);
    }
}

/// The usage at which new claims are refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// The limit on [`Usage::keys`].
    pub keys: Option<u64>,
    /// The limit on [`Usage::bytes`].
    pub bytes: Option<u64>,
    /// The limit on [`Usage::open_claims`].
    pub open_claims: Option<u64>,
}

impl Quota {
    /// Whether it limits nothing.
    #[inline]
    pub fn is_unlimited(&self) -> bool {
        self.keys.is_none() && self.bytes.is_none() && self.open_claims.is_none()
    }

    /// This quota, with the limits it leaves open taken from `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            keys: self.keys.or(fallback.keys),
            bytes: self.bytes.or(fallback.bytes),
            open_claims: self.open_claims.or(fallback.open_claims),
        }
    }

    /// Refuses a new key if `used` has reached a limit. `holder` names whose quota this is.
    pub fn admit(&self, used: Usage, holder: impl FnOnce() -> String) -> Result<()> {
        let limits = [
            (self.keys, used.keys, "keys"),
            (self.bytes, used.bytes, "bytes"),
            (self.open_claims, used.open_claims, "open claims"),
        ];
        for (limit, used, unit) in limits {
            if let Some(limit) = limit.filter(|&limit| used >= limit) {
                let message = format!("{} is at its quota of {limit} {unit}", holder());
                return Err(Error::new(ErrorKind::QuotaExceeded, message));
            }
        }
        Ok(())
    }
}
