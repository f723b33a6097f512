use std::fmt;

use onceward_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::run::encoding::{from_json, to_json};

pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a [`Tenant::run`](crate::Tenant::run) handler has no value, and so what becomes of its key.
///
/// | made by | meaning | a retry |
/// |---|---|---|
/// | `?` on any error | the outcome is unknown | is in doubt |
/// | [`Failure::refuse`] | refused for good | replays the refusal |
/// | [`Failure::nothing_happened`] | certainly had no effect | runs the handler |
///
/// A step's refusal that is passed on with `?` speaks only for that step. If the outcome of another
/// step is unknown, the key is in doubt.
pub struct Failure {
    pub(super) kind: Kind,
    pub(super) is_of_a_step: bool,
}

pub(super) enum Kind {
    Refused(Result<Vec<u8>>),
    NothingHappened(Cause),
    Unknown(Cause),
}

/// What a [`Failure`] says about the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureKind {
    /// It was [refused](Failure::refuse) for good.
    Refused,
    /// It [certainly had no effect](Failure::nothing_happened).
    NothingHappened,
    /// It may have had its effect.
    Unknown,
}

impl Failure {
    /// A final refusal, such as a declined card. `reason` is stored as JSON.
    pub fn refuse(reason: impl Serialize) -> Self {
        Self::new(Kind::Refused(to_json("refusal", &reason)))
    }

    /// The work certainly had no effect, so the key is [released](crate::Claim::release).
    pub fn nothing_happened(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::new(Kind::NothingHappened(cause.into()))
    }

    /// What it says about the work. Ask before you fall back from one step to another: a step
    /// whose outcome is unknown may have charged.
    ///
    /// ```
    /// use onceward::{Attempt, Failure, FailureKind};
    ///
    /// async fn pay(attempt: Attempt) -> Result<String, Failure> {
    ///     match attempt.step("card", async |_key| Err(Failure::refuse("expired"))).await {
    ///         Err(failure) if failure.kind() == FailureKind::Refused => {
    ///             let why: Option<String> = failure.reason();
    ///             attempt.step("wallet", async |_key| Ok(format!("wallet, as {why:?}"))).await
    ///         }
    ///         paid_or_unknown => paid_or_unknown,
    ///     }
    /// }
    ///
    /// let tenant = onceward::Store::in_memory()?.tenant("shop")?;
    /// assert_eq!(tenant.run("order-1", &10, pay).blocking()?.value, r#"wallet, as Some("expired")"#);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn kind(&self) -> FailureKind {
        match self.kind {
            Kind::Refused(_) => FailureKind::Refused,
            Kind::NothingHappened(_) => FailureKind::NothingHappened,
            Kind::Unknown(_) => FailureKind::Unknown,
        }
    }

    /// What was given to [`refuse`](Self::refuse), if this is a refusal and its reason is an `R`.
    pub fn reason<R: DeserializeOwned>(&self) -> Option<R> {
        let Kind::Refused(Ok(json)) = &self.kind else { return None };
        from_json(json).ok()
    }

    pub(super) fn new(kind: Kind) -> Self {
        Self { kind, is_of_a_step: false }
    }

    pub(super) fn of_a_step(self) -> Self {
        Self { is_of_a_step: true, ..self }
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self::new(Kind::Unknown(cause.into()))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Refused(_) => f.write_str("the request was refused"),
            Kind::NothingHappened(cause) => write!(f, "nothing happened: {cause}"),
            Kind::Unknown(cause) => write!(f, "the outcome is unknown: {cause}"),
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Refused(_) => f.write_str("Refused"),
            Kind::NothingHappened(cause) => f.debug_tuple("NothingHappened").field(cause).finish(),
            Kind::Unknown(cause) => f.debug_tuple("Unknown").field(cause).finish(),
        }
    }
}
