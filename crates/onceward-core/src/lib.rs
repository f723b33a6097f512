//! The vocabulary, the state machine and the [`Backend`] trait of onceward. No I/O.
//!
//! **Internal.** Anything here may change in any release: depend on `onceward` instead.

mod backend;
mod blob;
pub mod callback;
mod clock;
pub mod codec;
mod downstream;
mod encrypted;
pub mod error;
mod fingerprint;
mod id;
pub mod json;
mod machine;
mod quota;
mod record;
mod record_codec;
pub mod response;
pub mod rules;
mod stats;
mod submitted;
mod tables;
mod time;
mod version;

pub use backend::{
    Backend, BoxFuture, Caller, Cursor, Expect, IdHash, Page, Reply, Scan, Seen, Swap, Swapped,
    Unreadable, Write, ready,
};
pub use blob::Blob;
pub use clock::{Clock, ManualClock, SystemClock};
pub use downstream::{Downstream, DownstreamScope};
pub use encrypted::{EncryptionMark, KeyId, RowValue};
pub use error::{Error, ErrorKind, Result, Uncertain};
pub use fingerprint::{Fingerprint, FingerprintBuilder, StoredFingerprint};
pub use id::{RecordId, TenantName};
pub use machine::{ClaimMachine, Next};
pub use quota::{Quota, Usage};
pub use record::{Extras, Reconciled, Record, State, Unfinished};
pub use stats::{BackendStats, EngineStats};
pub use submitted::{Submitted, Ticket, Wait};
pub use tables::{Access, Ending, Job, KeyBounds, Row, TableBackend, Transaction};
pub use time::{Span, Timestamp};
pub use version::{ProcessId, ResultForm, Token, TokenMint, Version, random_u64};
