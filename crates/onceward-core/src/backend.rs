use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use serde::{Deserialize, Serialize};

use crate::{
    BackendStats, Blob, Error, ErrorKind, Quota, Record, RecordId, Result, Span, Submitted,
    TableBackend, TenantName, Timestamp, Usage, Version, Wait, codec,
};

/// A future that owns all it needs.
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A backend's answer. The work was submitted by the call: dropping this cancels nothing.
pub type Reply<T> = BoxFuture<Result<T>>;

/// An answer that is known already.
pub fn ready<T: Send + 'static>(result: Result<T>) -> Reply<T> {
    Box::pin(std::future::ready(result))
}

/// Stores records and compares them. It knows none of the [rules](crate::rules).
///
/// No answer reveals a write that is not durable, unless the store was told to sync less. An
/// owner's swaps take effect in the order of their calls, and before any later call on the key.
pub trait Backend: std::any::Any + Send + Sync + 'static {
    /// A hash of the id that clients cannot predict. A claim passes it on in its swaps, so that its
    /// key is hashed only once.
    fn hash(&self, id: &RecordId) -> IdHash;

    /// Reads a key.
    fn load(&self, id: &RecordId, caller: Caller) -> Reply<Seen>;

    /// Writes each key if it is as expected, and otherwise reads it. The swaps share a sync or a
    /// round trip. `submitted` is called once for each, in order. The backend may change the times
    /// in their records.
    fn write(&self, swaps: &mut [Swap], caller: Caller, submitted: &mut dyn FnMut(Submitted));

    /// `None` if a batch may send its next swaps, and otherwise resolves when it should ask again.
    fn room_for_batch(&self) -> Option<BoxFuture<()>> {
        None
    }

    /// Whether the ticket of a swap that was [decided](Submitted::decided) is acknowledged.
    fn poll_durable(&self, _wait: &mut Wait, _context: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Reads the next page. A record that does not change during a scan appears at least once.
    /// A scan ends however fast others write.
    fn scan(&self, scan: Scan) -> Reply<Page>;

    /// Resolves when the held record may have changed, or its lease may be over.
    fn changed(&self, held: &Record) -> BoxFuture<()>;

    /// Frees expired records and counts them.
    fn sweep(&self) -> Reply<u64>;

    /// What a tenant counts against its quota.
    fn usage(&self, tenant: &TenantName) -> Reply<Usage>;

    /// The same for each tenant that holds anything, by name.
    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>>;

    /// A snapshot of the backend's state.
    fn stats(&self) -> Reply<BackendStats>;

    /// Succeeds if the backend would take a new claim.
    fn health(&self) -> Reply<()>;

    /// Finishes what was submitted and lets go of files or connections.
    fn close(&self) -> Reply<()>;

    /// The lease that live owners must keep renewing, where nothing else shows that they died.
    fn liveness_lease(&self) -> Option<Span> {
        None
    }

    /// Extends the leases of open claims. Nothing waits for a renewal, so it may overtake other
    /// calls or be left out. The reply only tells the caller when to send more.
    fn renew(&self, mut renewals: Vec<Swap>) -> Reply<()> {
        self.write(&mut renewals, Caller::Async, &mut drop);
        ready(Ok(()))
    }

    /// Whether the store is marked as one that encrypts. It then refuses each swap that
    /// [starts clear text](Swap::starts_clear_text) and whose condition holds.
    fn encrypts(&self) -> bool;

    /// Copies the store into a directory, and counts the records.
    fn backup(&self, _destination: &Path) -> Reply<u64> {
        ready(Err(Error::new(ErrorKind::Unsupported, "only an embedded store can do this")))
    }

    /// The callers' own tables, if this backend has them.
    fn tables(&self) -> Option<&dyn TableBackend> {
        None
    }
}

impl dyn Backend {
    /// [Writes](Backend::write) one key.
    #[inline]
    pub fn swap(&self, swap: &mut Swap, caller: Caller) -> Submitted {
        let mut submitted = None;
        self.write(std::slice::from_mut(swap), caller, &mut |it| submitted = Some(it));
        submitted.expect("a backend answers each swap")
    }
}

/// Whether a call may block the thread that makes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// A plain thread, which may read the disk and sync for itself.
    Blocking,
    /// An executor's thread or a destructor, which must not wait.
    Async,
}

/// See [`Backend::hash`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdHash(pub u64);

/// A conditional write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Swap {
    /// The condition.
    pub expect: Expect,
    /// The write.
    pub write: Write,
    /// The tenant's quota. See [`admits`](Self::admits).
    pub quota: Quota,
    /// The cap on the whole store, if the swap comes from a process with one of its own.
    #[serde(skip)]
    pub cap: Option<Arc<Quota>>,
    /// Whether losing it in a power cut would only put its key in doubt. A backend that was told to
    /// may then answer before it syncs.
    pub may_be_unsynced: bool,
    /// Whether its caller has [waited for room](Backend::room_for_batch). It is then not refused
    /// because of other calls that wait.
    pub has_waited_for_room: bool,
    /// The key's [hash](Backend::hash), from the backend that takes this swap.
    #[serde(skip)]
    pub hash: Option<IdHash>,
}

impl Swap {
    /// A swap that no tenant quota binds.
    #[inline]
    pub fn new(expect: Expect, write: Write) -> Self {
        let quota = Quota::default();
        Self {
            expect,
            write,
            quota,
            cap: None,
            may_be_unsynced: false,
            has_waited_for_room: false,
            hash: None,
        }
    }

    /// Whether it lets in new work: a new key, or a new owner. That is refused first when room
    /// runs short, so that admitted work can finish.
    #[inline]
    pub fn admits(&self) -> bool {
        match self.expect {
            Expect::Vacant => true,
            Expect::Version(_) => self.write.record().is_some_and(Record::is_open),
            Expect::Held(_) => false,
        }
    }

    /// Whether it stores a claim or an operator's result without encryption. Work that was admitted
    /// before the store encrypted may finish, and the store may move what it holds already.
    #[inline]
    pub fn starts_clear_text(&self) -> bool {
        let is_new = !matches!(self.expect, Expect::Held(_));
        is_new && matches!(&self.write, Write::Put(record) if record.is_clear_text())
    }

    /// The part of `quota` that binds it. A takeover adds an open claim, but no key.
    #[inline]
    pub fn binding(&self, quota: Quota) -> Quota {
        match self.expect {
            Expect::Vacant => quota,
            _ => Quota { open_claims: quota.open_claims, ..Quota::default() },
        }
    }
}

/// What must be stored for a swap to apply. An expired record counts as none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expect {
    /// No record.
    Vacant,
    /// Exactly this version.
    Version(Version),
    /// An open claim with this version's token and an earlier step, whose lease is not over.
    Held(Version),
}

impl Expect {
    /// The comparison that every backend makes, on its own clock.
    #[inline]
    pub fn is_met(self, live: Option<&Record>, now: Timestamp) -> bool {
        match (self, live) {
            (Self::Vacant, live) => live.is_none(),
            (_, None) => false,
            (Self::Version(version), Some(record)) => record.version == version,
            (Self::Held(next), Some(record)) => {
                record.version.token == next.token
                    && record.version.step < next.step
                    && record.is_held(now)
            }
        }
    }
}

/// The effect of a swap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Write {
    /// Store the record, with `written_at` set to the backend's time.
    Put(Record),
    /// Store the record with the times it has.
    Restore(Record),
    /// Forget the key.
    Remove(RecordId),
}

impl Write {
    /// The key that is written.
    #[inline]
    pub fn id(&self) -> &RecordId {
        match self {
            Self::Put(record) | Self::Restore(record) => &record.id,
            Self::Remove(id) => id,
        }
    }

    /// The record that is written, if any.
    #[inline]
    pub fn record(&self) -> Option<&Record> {
        match self {
            Self::Put(record) | Self::Restore(record) => Some(record),
            Self::Remove(_) => None,
        }
    }
}

/// What became of a swap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Swapped {
    /// It was written at this time, and is as durable as the store promises.
    Applied(Timestamp),
    /// The condition did not hold; this is what is stored.
    Refused(Seen),
}

/// A key as a backend saw it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    /// The record, unless there is none or it has expired.
    pub record: Option<Arc<Record>>,
    /// The backend's time.
    pub now: Timestamp,
}

/// Where a scan goes on. Only the backend that made it can read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor(pub Blob);

impl Cursor {
    /// Holds a backend's own position.
    pub fn encode(position: &impl Serialize) -> Self {
        Self(codec::encode(position).as_slice().into())
    }

    /// The position that it was made from.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        codec::decode(&self.0)
            .map_err(|_| Error::new(ErrorKind::InvalidInput, "the cursor is another store's"))
    }
}

/// Asks for a page of records.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scan {
    /// Only this tenant's.
    pub tenant: Option<TenantName>,
    /// Only open and abandoned ones.
    pub unfinished_only: bool,
    /// From the previous page.
    pub after: Option<Cursor>,
}

impl Scan {
    /// About how many records a page holds.
    pub const PAGE_RECORDS: usize = 1000;
    /// About how many bytes a page holds, if it reaches that first.
    pub const PAGE_BYTES: u64 = 8 << 20;

    /// Whether the record belongs in the page.
    pub fn selects(&self, record: &Record, now: Timestamp) -> bool {
        now < record.expires_at()
            && self
                .tenant
                .as_ref()
                .is_none_or(|tenant| tenant.prefix() == record.id.tenant_prefix())
            && (!self.unfinished_only || record.is_unsettled())
    }
}

/// A page of a scan. It may be empty while more follow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    /// The records, in no promised order.
    pub records: Vec<Record>,
    /// The backend's time.
    pub now: Timestamp,
    /// Where to go on, unless this was the last page.
    pub next: Option<Cursor>,
    /// The records that were left out because they cannot be read.
    pub unreadable: Vec<Unreadable>,
}

/// Why a listing cannot read one record. Only a reconciler goes on past it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unreadable {
    is_newer: bool,
    message: String,
}

impl TryFrom<Error> for Unreadable {
    type Error = Error;

    /// Gives back an error that concerns more than one record.
    fn try_from(error: Error) -> Result<Self> {
        let is_newer = error.kind() == ErrorKind::NewerFormat;
        let is_of_one_record =
            is_newer || error.kind() == ErrorKind::Damaged && !error.store_stopped();
        if is_of_one_record {
            Ok(Self { is_newer, message: error.to_string() })
        } else {
            Err(error)
        }
    }
}

impl From<Unreadable> for Error {
    fn from(Unreadable { is_newer, message }: Unreadable) -> Self {
        Self::new(if is_newer { ErrorKind::NewerFormat } else { ErrorKind::Damaged }, message)
    }
}
