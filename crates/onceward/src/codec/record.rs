use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use onceward_core::response::KEPT_REQUEST_MAGIC;
use onceward_core::{Fingerprint, State, Timestamp};

use crate::codec::progress::{Ending, Progress, Step};

/// A key's record as it was when read. `Debug` shows neither its result nor its progress.
///
/// [`Store::export`](crate::Store::export) also lists records that it cannot decrypt. Those show
/// no result, progress, request, steps, label or fingerprint: see [`is_readable`](Self::is_readable).
#[derive(Clone)]
pub struct Record {
    /// As it is stored.
    pub(crate) inner: Arc<onceward_core::Record>,
    /// The same without encryption, if that is known.
    pub(crate) plain: Option<Arc<onceward_core::Record>>,
    pub(crate) read_at: Timestamp,
}

/// Where the work for a key stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// An owner is at work.
    InProgress,
    /// The key is *in doubt*: its owner vanished, and the work may or may not have happened.
    Abandoned,
    /// The work succeeded.
    Completed,
    /// The work was refused for good.
    Failed,
    /// The HTTP layer saw the request turned away, most likely before any work. A retry is treated
    /// as for a key in doubt, but the key is not listed as unfinished, and expires with its TTL.
    TurnedAway,
    /// The key was [forgotten](crate::Tenant::forget), and is new. Only an export shows this.
    Forgotten,
    /// The work succeeded or was refused for good, and its result was [erased](crate::Tenant::erase).
    Erased,
}

/// What is known of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StepStatus {
    /// It returned a value.
    Done,
    /// It was refused for good.
    Refused,
    /// It had no effect.
    NothingHappened,
    /// It is running, was cut off or failed, and may have taken effect.
    Unknown,
}

/// A step of unfinished work. `Debug` does not show its value.
#[derive(Clone)]
#[non_exhaustive]
pub struct StepRecord {
    /// The step's name.
    pub name: String,
    /// The key that the step was given, with which to ask a gateway what happened.
    pub downstream_key: String,
    /// What is known of it.
    pub status: StepStatus,
    /// Its value as JSON, if it is done and the value could be stored.
    pub json: Option<String>,
}

impl fmt::Debug for StepRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StepRecord({:?}, {:?})", self.name, self.status)
    }
}

impl Record {
    pub(crate) fn new(inner: impl Into<Arc<onceward_core::Record>>, read_at: Timestamp) -> Self {
        let inner = inner.into();
        Self { plain: inner.encrypted_with().is_none().then(|| inner.clone()), inner, read_at }
    }

    /// Whether its result, progress, request and steps can be seen. Only an exported record can
    /// lack that, when the store has no key that decrypts it. It can be imported all the same.
    pub fn is_readable(&self) -> bool {
        self.plain.is_some()
    }

    /// What is not encrypted can be read either way.
    fn clearest(&self) -> &onceward_core::Record {
        self.plain.as_ref().unwrap_or(&self.inner)
    }

    /// What the work is: the claim's own [label](crate::ClaimOp::label), or the one that the HTTP
    /// layer or `run` [gave it](crate::Builder::labels).
    pub fn label(&self) -> Option<&str> {
        self.clearest().label()
    }

    /// The tenant's name.
    pub fn tenant(&self) -> &str {
        self.inner.id.tenant()
    }

    /// The key.
    pub fn key(&self) -> &[u8] {
        self.inner.id.key()
    }

    /// Where the work stands.
    pub fn status(&self) -> Status {
        match self.inner.state {
            State::Open { .. } if self.inner.is_held(self.read_at) => Status::InProgress,
            State::Open { .. } | State::Abandoned(_) => Status::Abandoned,
            State::Completed(_) => Status::Completed,
            State::Failed(_) => Status::Failed,
            State::TurnedAway(_) => Status::TurnedAway,
            State::Forgotten => Status::Forgotten,
            State::Erased => Status::Erased,
        }
    }

    /// The request's fingerprint. An imported record may have none, and then matches any request.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.clearest().fingerprint.known()
    }

    /// How many owners the key has had.
    pub fn attempt(&self) -> u32 {
        self.inner.attempt
    }

    /// Whether it is in doubt, and reconcilers have used up their attempts at it.
    pub fn is_given_up(&self) -> bool {
        self.status() == Status::Abandoned && self.inner.reconciled().is_given_up
    }

    /// Whether its request is one that the HTTP layer has kept for its own reconciler.
    pub(crate) fn has_kept_request(&self) -> bool {
        self.request().is_some_and(|request| request.starts_with(KEPT_REQUEST_MAGIC))
    }

    /// Whether that reconciler will still take it.
    pub(crate) fn awaits_layers_reconciler(&self) -> bool {
        self.status() == Status::Abandoned && !self.is_given_up() && self.has_kept_request()
    }

    /// The last recovery point of unfinished work.
    pub fn progress(&self) -> Option<&[u8]> {
        Progress::decode(self.plain.as_ref()?.progress()).own
    }

    /// The request that was [stored](crate::ClaimOp::store_request) with unfinished work.
    pub fn request(&self) -> Option<&[u8]> {
        self.plain.as_ref()?.request()
    }

    /// The [steps](crate::Attempt::step) that unfinished work has begun, in their order.
    pub fn steps(&self) -> Vec<StepRecord> {
        let progress = self.plain.as_ref().and_then(|plain| plain.progress());
        let describe = |step: &Step| {
            let (status, json) = match &step.ending {
                Some(Ending::Value(json)) => (StepStatus::Done, json.clone()),
                Some(Ending::Refused(_)) => (StepStatus::Refused, None),
                _ if step.is_open() => (StepStatus::Unknown, None),
                _ => (StepStatus::NothingHappened, None),
            };
            let downstream_key = self.clearest().step_key(&step.name).unwrap_or_default();
            StepRecord { name: step.name.clone(), downstream_key, status, json }
        };
        Progress::decode(progress).history.last_tries().into_iter().map(describe).collect()
    }

    /// The result of completed or failed work.
    pub fn result(&self) -> Option<&[u8]> {
        self.plain.as_ref()?.result()
    }

    /// For unfinished work, its [downstream key](crate::Attempt::downstream_key), with which to
    /// ask a gateway what happened. **Each of its [`steps`](Self::steps) has a key of its own**, so
    /// this is `None` if there may be steps that cannot be read.
    pub fn downstream_key(&self) -> Option<String> {
        self.clearest()
            .downstream_key()
            .filter(|_| self.is_readable() || self.inner.progress().is_none())
    }

    /// When the key was first claimed.
    pub fn created_at(&self) -> SystemTime {
        self.inner.created().into()
    }

    /// When it reached its present status.
    pub fn status_since(&self) -> SystemTime {
        let claimed = self.inner.claimed().filter(|_| self.status() == Status::InProgress);
        claimed.unwrap_or(self.inner.held_until()).into()
    }

    /// When the key becomes new again. A key in progress does not expire, and neither does one in
    /// doubt unless [`abandoned_ttl`](crate::Builder::abandoned_ttl) is set.
    pub fn expires_at(&self) -> Option<SystemTime> {
        let expires = self.status() != Status::InProgress && !self.inner.is_kept_until_settled();
        expires.then(|| self.inner.expires_at().into())
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Record({:?}, {:?}, attempt {})", self.inner.id, self.status(), self.attempt())
    }
}
