use std::fmt;

use onceward_core::Result;
use serde::Serialize;

use super::to_json;

pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a [`Tenant::run`](crate::Tenant::run) handler has no value, and so what becomes of its key.
///
/// | made by | meaning | a retry |
/// |---|---|---|
/// | `?` on any error | the outcome is unknown | is in doubt |
/// | [`Failure::refuse`] | refused for good | replays the refusal |
/// | [`Failure::nothing_happened`] | certainly had no effect | runs the handler |
pub struct Failure(pub(super) Kind);

pub(super) enum Kind {
    Refused(Result<Vec<u8>>),
    NothingHappened(Cause),
    Unknown(Cause),
}

impl Failure {
    /// A final refusal, such as a declined card. `reason` is stored as JSON.
    pub fn refuse(reason: impl Serialize) -> Self {
        Self(Kind::Refused(to_json("refusal", &reason)))
    }

    /// The work certainly had no effect, so the key is [released](crate::Claim::release).
    pub fn nothing_happened(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(Kind::NothingHappened(cause.into()))
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self(Kind::Unknown(cause.into()))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Refused(_) => f.write_str("the request was refused"),
            Kind::NothingHappened(cause) => write!(f, "nothing happened: {cause}"),
            Kind::Unknown(cause) => write!(f, "the outcome is unknown: {cause}"),
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Refused(_) => f.write_str("Refused"),
            Kind::NothingHappened(cause) => f.debug_tuple("NothingHappened").field(cause).finish(),
            Kind::Unknown(cause) => f.debug_tuple("Unknown").field(cause).finish(),
        }
    }
}
