//! The messages on a store's socket.
//!
//! The host sends [`GREETING`], the other end a [`Hello`], and the host its [`Admission`]. From then
//! on they exchange [`ToHost`] and [`FromHost`].

use std::borrow::Cow;
use std::ffi::OsString;
use std::time::Duration;

use onceward_core::{
    Blob, EncryptionMark, Ending, Error, ErrorKind, Extras, KeyBounds, ProcessId, Quota, Record,
    RecordId, Result, Scan, Span, Swap, Swapped, TenantName, Uncertain, codec, error,
};
use onceward_engine::{Durability, Identity};
use serde::{Deserialize, Serialize};

use super::channel::{Inbox, push_frame};
use crate::base::limits::NAME_BYTES_MAX;

/// The number changes with any change to a message, a record's format or the tool's requests.
pub(super) const GREETING: &[u8; 16] = b"onceward calls 1";
/// How long a guest, or the tool, waits for a word from a host.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// Above a page that ends in the largest result. A guest's own messages have a lower limit.
pub(super) const MESSAGE_BYTES_MAX: usize = 128 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    Tool,
    Guest(ProcessId, GuestSettings),
}

/// What a guest was opened with, as far as its host must honour it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct GuestSettings {
    pub(super) durability: Durability,
    pub(super) write_bytes_max: u64,
    pub(super) transaction_bytes_max: usize,
    pub(super) cap: Quota,
    pub(super) encryption_mark: EncryptionMark,
}

impl GuestSettings {
    pub(super) fn message_bytes_max(&self) -> usize {
        self.write_bytes_max as usize + (1 << 20)
    }
}

/// It has no [`Welcome`] for the tool, if the store takes no guests.
pub(super) type Admission = Result<Option<Welcome>, Failure>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) host: ProcessId,
    pub(super) identity: Identity,
    pub(super) durability: Durability,
    pub(super) encrypts: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct CallId(pub(super) u64);

#[derive(Serialize, Deserialize)]
pub(super) enum ToHost<'a> {
    /// Swaps are answered in their order, and so need no id.
    Swap(Cow<'a, Swap>),
    Call(CallId, Cow<'a, Call>),
    /// Asks for a tenant's turn at its tables, which the call's id then names.
    Begin(CallId, TenantName),
    Step(CallId, Step),
    /// An encoded request of the operator's tool.
    Tool(Blob),
}

/// A call that can be repeated. Each stands for the backend's call of the same name.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Call {
    Load(RecordId),
    Scan(Scan),
    Changed(Box<Record>),
    Sweep,
    Usage(TenantName),
    UsageByTenant,
    Stats,
    Health,
    Backup(OsString),
    ReadTable(TenantName, TableRead),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum TableRead {
    Get(String, Blob),
    Range(String, KeyBounds, usize),
}

/// A closure's writes since its last step, and what it does next.
#[derive(Serialize, Deserialize)]
pub(super) struct Step {
    pub(super) turn: CallId,
    pub(super) writes: Vec<(String, Blob, Option<Blob>)>,
    pub(super) then: TableAction,
}

#[derive(Serialize, Deserialize)]
pub(super) enum TableAction {
    Nothing,
    Read(TableRead),
    ClearSome,
    End(Ending),
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromHost {
    Swapped(Result<Swapped, Failure>),
    /// The encoded value of a call. It is `None` for a turn that is over, or that never began.
    Answer(CallId, Result<Option<Blob>, Failure>),
    /// The host is still at work, and has done so much of the tool's request.
    Working {
        done: u64,
        total: u64,
    },
}

/// An [`Error`] that can travel.
#[derive(Serialize, Deserialize)]
pub(super) struct Failure {
    /// Its place in `KINDS`.
    kind: u8,
    message: String,
    may_have_committed: bool,
    store_stopped: bool,
}

/// `ErrorKind` is public, and so does not derive an encoding that would have to be kept.
const KINDS: [ErrorKind; 19] = {
    use ErrorKind::*;
    [
        Io,
        InvalidInput,
        TooLarge,
        QuotaExceeded,
        StorageFull,
        ClaimLost,
        Conflict,
        Locked,
        NotAStore,
        NewerFormat,
        Damaged,
        Closed,
        TimedOut,
        Unavailable,
        Unsupported,
        Reentrant,
        Encoding,
        Encryption,
        Erased,
    ]
};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or_default() as u8,
            message: error::message(&error).into(),
            may_have_committed: error.may_have_committed(),
            store_stopped: error.store_stopped(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = KINDS.get(usize::from(failure.kind)).copied().unwrap_or(ErrorKind::Io);
        let error = Self::new(kind, failure.message);
        let error = if failure.may_have_committed { error.uncertain() } else { error };
        if failure.store_stopped { error::stopped(error) } else { error }
    }
}

pub(super) fn encoded(value: &impl Serialize) -> Blob {
    codec::encode(value).as_slice().into()
}

/// Whether the API could have made this swap in that process. The engine trusts what it is given:
/// a field over its limit would not fit the directory, and nobody would end another process's claim.
pub(super) fn is_sound(swap: &Swap, sender: ProcessId) -> bool {
    let (id, names) = (swap.write.id(), 1..=NAME_BYTES_MAX);
    let fits = |extras: &Extras| {
        let mut texts = extras.label.iter().chain(&extras.request_type);
        texts.all(|text| text.len() <= Extras::LABEL_BYTES_MAX)
            && extras.encrypted_details.iter().all(|it| it.len() <= Extras::DETAILS_BYTES_MAX)
    };
    names.contains(&id.tenant().len())
        && names.contains(&id.key().len())
        && swap.write.record().is_none_or(|record| {
            // An imported record may have been written a while ago, and be kept so much longer.
            record.keep.as_micros() / 2 <= Span::MAX.as_micros()
                && (!record.is_open() || record.version.token.process() == sender)
                && record.extras.as_deref().is_none_or(fits)
        })
}

/// Reads any bytes as each kind of message, for the fuzz target. Returns how many it has read.
///
/// # Panics
/// If a message changes on its second way through the socket.
pub fn decode_untrusted(input: &[u8]) -> usize {
    fn read_all<T: Serialize + serde::de::DeserializeOwned>(
        mut input: &[u8],
        check: fn(&T),
    ) -> usize {
        let (mut inbox, mut count) = (Inbox::default(), 0);
        while let Ok(message) = inbox.receive::<T>(&mut input, MESSAGE_BYTES_MAX) {
            check(&message);
            let (mut once, mut twice) = (Vec::new(), Vec::new());
            push_frame(&mut once, &message);
            push_frame(&mut twice, &codec::decode::<T>(&once[4..]).expect("our own encoding"));
            assert_eq!(once, twice);
            count += 1;
        }
        count
    }
    let check_swap = |message: &ToHost<'_>| {
        if let ToHost::Swap(swap) = message {
            is_sound(swap, ProcessId(0));
        }
    };
    read_all::<ToHost<'_>>(input, check_swap)
        + read_all::<FromHost>(input, |_| {})
        + read_all::<Hello>(input, |_| {})
        + read_all::<Admission>(input, |_| {})
}
