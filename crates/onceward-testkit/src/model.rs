//! What one key should do, written from the guarantees. It shares no code with the store.

use std::time::{Duration, SystemTime};

use onceward::{ErrorKind, Fingerprint, Outcome, Record, Result, Status};

/// How long the model's stores keep abandoned claims. No TTL in a test may be longer.
pub const ABANDONED_TTL: Duration = Duration::from_secs(600);

/// Tells owners apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerId(pub u64);

/// What a claim asks for.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    /// Who asks.
    pub owner: OwnerId,
    /// For which request.
    pub fingerprint: Fingerprint,
    /// How long its result is to be kept.
    pub ttl: Duration,
    /// Its lease.
    pub lease: Option<Duration>,
}

/// What an owner does.
#[derive(Clone, Debug)]
pub enum Deed {
    /// Stores a success.
    Complete(Vec<u8>),
    /// Stores a refusal.
    Fail(Vec<u8>),
    /// Saves a recovery point.
    Progress(Vec<u8>),
    /// Renews its lease.
    Renew,
    /// Releases.
    Release,
    /// Drops its guard.
    Vanish,
}

/// What a claim hears.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Heard {
    /// It owns the key, in this attempt and with this progress.
    Owner(u32, Option<Vec<u8>>),
    /// A stored result.
    Replay(Status, Vec<u8>),
    /// The work has ended, and its result is gone.
    Erased,
    /// Someone else is at work.
    Busy,
    /// Another request has the key.
    Mismatch,
}

impl Heard {
    /// The same for an answer that may be an error.
    pub fn of_result(outcome: &Result<Outcome>) -> Result<Self> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Erased => Ok(Self::Erased),
            outcome => outcome.as_ref().map(Self::of).map_err(Clone::clone),
        }
    }

    /// What the store's answer amounts to.
    pub fn of(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Claimed(claim) | Outcome::Recovered(claim) => {
                assert_eq!(
                    matches!(outcome, Outcome::Claimed(_)),
                    claim.attempt() == 1,
                    "{outcome:?}"
                );
                Self::Owner(claim.attempt(), claim.progress().map(Vec::from))
            }
            Outcome::Completed(stored) => Self::Replay(Status::Completed, stored.bytes().into()),
            Outcome::Failed(stored) => Self::Replay(Status::Failed, stored.bytes().into()),
            Outcome::InProgress(_) => Self::Busy,
            Outcome::Mismatch(_) => Self::Mismatch,
        }
    }
}

/// What a read of a live key shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    status: Status,
    fingerprint: Option<Fingerprint>,
    attempt: u32,
    /// The result or the progress.
    bytes: Option<Vec<u8>>,
    expires_at: Option<SystemTime>,
    /// Until the work is finished, the longest TTL that any attempt asked for.
    ttl: Option<Duration>,
}

impl View {
    /// Where the work stands.
    pub fn status(&self) -> Status {
        self.status
    }

    /// What the store's record amounts to.
    pub fn of(record: &Record) -> Self {
        Self {
            status: record.status(),
            fingerprint: record.fingerprint(),
            attempt: record.attempt(),
            bytes: record.result().or(record.progress()).map(Vec::from),
            expires_at: record.expires_at(),
            ttl: onceward::internal::Snapshot::from(record.clone()).0.claim_ttl().map(Into::into),
        }
    }
}

/// One key.
#[derive(Clone, Debug, Default)]
pub struct Key {
    view: Option<View>,
    holder: Option<(Ask, Option<SystemTime>)>,
    writes: u64,
    /// The view from when it was abandoned, until a caller changes it.
    doubt: Option<View>,
}

impl Key {
    /// How often a caller has changed it.
    pub fn writes(&self) -> u64 {
        self.writes
    }

    /// Lets time do its work.
    fn at(&mut self, now: SystemTime) {
        if let Some((_, Some(lease_end))) =
            self.holder.filter(|(_, end)| end.is_some_and(|end| end <= now))
        {
            self.settle(Status::Abandoned, lease_end + ABANDONED_TTL);
        }
        self.view.take_if(|view| view.expires_at.is_some_and(|end| end <= now));
    }

    fn settle(&mut self, status: Status, expires_at: SystemTime) {
        self.holder = None;
        let view = self.view.as_mut().expect("a held key has a view");
        (view.status, view.expires_at) = (status, Some(expires_at));
        self.doubt = (status == Status::Abandoned).then(|| view.clone());
    }

    fn finish(&mut self, status: Status, now: SystemTime) {
        let ttl = self.view.as_mut().and_then(|view| view.ttl.take());
        self.settle(status, now + ttl.expect("unfinished work has a TTL"));
    }

    /// Reads it.
    pub fn view(&mut self, now: SystemTime) -> Option<View> {
        self.at(now);
        self.view.clone()
    }

    /// Claims it.
    pub fn claim(&mut self, ask: Ask, now: SystemTime) -> Heard {
        let (attempt, progress) = match self.view(now) {
            None => (1, None),
            Some(view) if view.fingerprint != Some(ask.fingerprint) => return Heard::Mismatch,
            Some(View { status: Status::InProgress, .. }) => return Heard::Busy,
            Some(View { status: Status::Erased, .. }) => return Heard::Erased,
            Some(View { status: Status::Abandoned, attempt, bytes, .. }) => (attempt + 1, bytes),
            Some(View { status, bytes, .. }) => {
                return Heard::Replay(status, bytes.unwrap_or_default());
            }
        };
        let ttl = self.view.as_ref().and_then(|view| view.ttl).max(Some(ask.ttl));
        let fingerprint = Some(ask.fingerprint);
        self.view = Some(View {
            status: Status::InProgress,
            fingerprint,
            attempt,
            bytes: progress.clone(),
            expires_at: None,
            ttl,
        });
        (self.holder, self.doubt) = (Some((ask, ask.lease.map(|lease| now + lease))), None);
        self.writes += 1;
        Heard::Owner(attempt, progress)
    }

    /// Has `owner` act on it, and says whether it still may.
    pub fn act(&mut self, owner: OwnerId, deed: &Deed, now: SystemTime) -> bool {
        self.at(now);
        let (Some((ask, _)), Some(view)) =
            (self.holder.filter(|(ask, _)| ask.owner == owner), &mut self.view)
        else {
            return false;
        };
        if let Deed::Complete(bytes) | Deed::Fail(bytes) | Deed::Progress(bytes) = deed {
            view.bytes = Some(bytes.clone());
        }
        match deed {
            Deed::Complete(_) => self.finish(Status::Completed, now),
            Deed::Fail(_) => self.finish(Status::Failed, now),
            Deed::Progress(_) | Deed::Renew => {
                self.holder = Some((ask, ask.lease.map(|lease| now + lease)))
            }
            Deed::Release if view.attempt == 1 && view.bytes.is_none() => {
                (self.view, self.holder) = (None, None)
            }
            Deed::Release | Deed::Vanish => self.settle(Status::Abandoned, now + ABANDONED_TTL),
        }
        self.writes += 1;
        true
    }

    /// Has an operator settle it: with a success, or by forgetting it.
    pub fn resolve(&mut self, result: Option<Vec<u8>>, now: SystemTime) {
        (self.writes, self.doubt) = (self.writes + 1, None);
        match (result, &mut self.view) {
            (Some(bytes), Some(view)) => {
                view.bytes = Some(bytes);
                self.finish(Status::Completed, now);
            }
            _ => (self.view, self.holder) = (None, None),
        }
    }

    /// Erases its result if it has one, and returns that.
    pub fn erase(&mut self, now: SystemTime) -> Option<Vec<u8>> {
        self.at(now);
        let has_result =
            |view: &&mut View| matches!(view.status, Status::Completed | Status::Failed);
        let view = self.view.as_mut().filter(has_result)?;
        (self.writes, view.status) = (self.writes + 1, Status::Erased);
        view.bytes.take()
    }

    /// A full disk may have had no room for its abandonment, which the next opening then repeats.
    /// So its doubt may last until later, as `found` says.
    pub fn abandon_again(&mut self, found: &View) {
        if let Some(doubt) = self.doubt.as_mut().filter(|it| it.expires_at <= found.expires_at) {
            doubt.expires_at = found.expires_at;
            self.view = Some(doubt.clone());
        }
    }

    /// The store was opened again at `now`, so its owner is dead.
    pub fn restart(&mut self, now: SystemTime) {
        self.at(now);
        if self.holder.is_some() {
            self.settle(Status::Abandoned, now + ABANDONED_TTL);
        }
    }
}
