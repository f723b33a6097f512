use onceward_core::{
    Cursor, Error, ErrorKind, Page, RecordId, Scan, Seen, Swap, Swapped, TenantName, Timestamp,
    Unreadable,
};

use crate::row::Tallied;

/// The result of one try at a server.
pub type Tried<T> = Result<T, Fault>;

/// Why a try failed.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The server did not carry it out, and may later.
    NotReached(String),
    /// The server may have carried it out.
    ReplyLost(String),
    /// It was not carried out, and another try would not help.
    Refused(Error),
}

impl Fault {
    pub(crate) fn is_of_one_record(&self) -> bool {
        let kinds = [ErrorKind::Damaged, ErrorKind::NewerFormat];
        matches!(self, Self::Refused(error) if kinds.contains(&error.kind()))
    }

    /// For a listing, which leaves out a record that it cannot read, and fails for any other fault.
    pub fn into_unreadable(self) -> Tried<Unreadable> {
        let Self::Refused(error) = self else { return Err(self) };
        Ok(error.try_into()?)
    }

    /// The cause.
    pub fn into_text(self) -> String {
        match self {
            Self::NotReached(text) | Self::ReplyLost(text) => text,
            Self::Refused(error) => error.to_string(),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// A page of a usage count.
#[derive(Debug)]
pub struct Tally {
    /// The records, without their payloads.
    pub records: Vec<Tallied>,
    /// The server's time.
    pub now: Timestamp,
    /// Where to go on, unless this was the last page.
    pub next: Option<Cursor>,
}

/// How a server is doing.
#[derive(Debug)]
pub struct Condition {
    /// Whether it is known to sync before it answers.
    pub synced: bool,
    /// Why it would refuse a new key, if it would.
    pub refusal: Option<Error>,
}

/// Swaps of one lane can share a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane(pub u16);

/// What is known of a swap that goes alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prospect {
    /// Nothing.
    Open,
    /// A batch did not write it, so something is likely in its way.
    Doubtful,
}

/// A driver. Each call is one try, which may be dropped at any point.
pub trait Server: Send + Sync + 'static {
    /// The kind of server, for errors. Its URL is never shown: it may hold a password.
    const NAME: &'static str;

    /// Whether a swap that a batch leaves unsettled may have met a copy of itself.
    fn resends_unasked(&self) -> bool {
        false
    }

    /// How many batches of one lane may be on their way before the next waits, and grows.
    fn batches_in_flight(&self) -> usize;

    /// Gets the server ready for its first call.
    fn prepare(&self) -> impl Future<Output = Tried<()>> + Send {
        async { Ok(()) }
    }

    /// Reads a key.
    fn load(&self, id: &RecordId) -> impl Future<Output = Tried<Seen>> + Send;

    /// Writes a key if it is as expected, and otherwise reads it. Quotas are not its concern.
    fn swap(&self, swap: &Swap, prospect: Prospect) -> impl Future<Output = Tried<Swapped>> + Send;

    /// Where a swap may join others, unless it must go alone.
    fn lane(&self, swap: &Swap) -> Option<Lane>;

    /// Tries swaps of one lane together. Each gets its answer in order, or `None` to go on alone.
    fn swap_many(
        &self,
        swaps: &[&Swap],
    ) -> impl Future<Output = Tried<Vec<Option<Swapped>>>> + Send;

    /// Extends leases. A renewal that cannot be written at once is left out.
    fn renew(&self, renewals: &[Swap]) -> impl Future<Output = Tried<()>> + Send;

    /// Reads a page.
    fn scan(&self, scan: &Scan) -> impl Future<Output = Tried<Page>> + Send;

    /// Reads a page of a usage count, of one tenant or of all.
    fn tally(
        &self,
        tenant: Option<&TenantName>,
        after: Option<&Cursor>,
    ) -> impl Future<Output = Tried<Tally>> + Send;

    /// Frees up to [`Scan::PAGE_RECORDS`] expired records, and counts them.
    fn sweep_batch(&self) -> impl Future<Output = Tried<u64>> + Send;

    /// How many keys in doubt it has removed after their expiry. Redis does that unseen.
    fn doubts_expired(&self) -> u64 {
        0
    }

    /// Fails if the server is unfit to hold keys.
    fn check(&self) -> impl Future<Output = Tried<Condition>> + Send;

    /// Fails if a write would not be acknowledged, where only trying one can tell.
    fn try_writing(&self) -> impl Future<Output = Tried<()>> + Send {
        async { Ok(()) }
    }

    /// Whether the server may still carry out a request whose try was given up.
    fn has_overdue_requests(&self) -> bool {
        false
    }

    /// How many claims may be on their way at once, so that none waits out its try in the driver.
    fn concurrent_claims(&self) -> Option<usize> {
        None
    }

    /// A try timed out, so its connection may be dead.
    fn distrust_connection(&self) {}

    /// Lets go of idle connections.
    fn disconnect(&self);
}
