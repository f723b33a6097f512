//! A crash-safe embedded store of idempotency keys.
//!
//! Claim a key before you do the work, and store the result when it is done. Every retry then gets
//! that result, and if the first attempt vanished, the retry is told so.
//!
//! ```
//! use onceward::{Fingerprint, Outcome, Store};
//!
//! # #[tokio::main] async fn main() -> onceward::Result<()> {
//! # let directory = tempfile::tempdir().unwrap();
//! let store = Store::open(&directory)?;
//! let tenant = store.tenant("acct_42")?;
//!
//! match tenant.claim("order-1001", Fingerprint::of(b"request body")).await? {
//!     Outcome::Claimed(claim) => claim.complete(b"receipt").await?,
//!     Outcome::Recovered(claim) => println!("attempt {}: check before charging", claim.attempt()),
//!     Outcome::Completed(stored) | Outcome::Failed(stored) => println!("{:?}", stored.bytes()),
//!     Outcome::InProgress(busy) => println!("retry in {:?}", busy.retry_after()),
//!     Outcome::Mismatch(_) => println!("this key belongs to another request"),
//! }
//! assert_eq!(tenant.get("order-1001").await?.unwrap().result(), Some(&b"receipt"[..]));
//! # Ok(()) }
//! ```
//!
//! Each operation is a value that does nothing until you `.await` it, on any executor, or call
//! `.blocking()`. [`Tenant::run`] wraps the steps above in one typed call, and
//! [`Claim::complete_with`] commits your own data together with the result.
//! [`Tenant::claim_many`] and [`Tenant::run_many`] take batches. With [`Attempt::step`] and a
//! [`Reconciler`], work that a crash cut off finishes itself.
//!
//! # Features
//! `encryption` adds `Builder::encryption`. `metrics` and `tracing` report to the crates of those
//! names. All three are off by default.
//!
//! # Guarantees
//! 1. **One owner.** Of all callers that race for a tenant's key, exactly one gets the claim.
//! 2. **Acknowledged means durable.** A call that returned `Ok` survives a power cut, and no answer
//!    reveals a write that is not durable yet.
//! 3. **No silent second run.** If an owner vanishes, its key is in doubt until somebody settles it.
//!    The next owner is told so, and the old one's writes are refused.
//! 4. **Nothing is forgotten early.** A full store refuses new claims; it never evicts.
//! 5. **Damage is an error**, never a missing key or a wrong result.
//! 6. **Tenants are apart.** They cannot see each other, and quotas bound each one.

mod admin;
mod builder;
mod claim;
mod downstream;
mod encryption;
mod fork;
#[doc(hidden)]
pub mod internal;
mod limits;
mod op;
mod policy;
mod progress;
mod reconciler;
mod records;
mod run;
mod shutdown;
mod stats;
mod store;
mod tables;
mod telemetry;
mod tenant;

pub use builder::{Builder, Durability};
pub use claim::{
    Atomic, AtomicOp, Attempt, Busy, Claim, ClaimManyOp, ClaimOp, Mismatch, Outcome,
    SqlTransaction, Stored,
};
pub use downstream::DownstreamKeys;
#[cfg(feature = "encryption")]
pub use encryption::Keyring;
pub use onceward_core::{Error, ErrorKind, Fingerprint, FingerprintBuilder, ManualClock, Result};
pub use op::Op;
pub use policy::{Policy, Quota};
pub use reconciler::{Reconciler, Work};
pub use records::{
    Cursor, Imported, Page, Purged, Record, Resolution, Status, StepRecord, StepStatus,
};
pub use run::{Failure, FailureKind, Ran, Refusal, RunError, RunManyOp, RunOp};
pub use shutdown::CloseOp;
pub use stats::{Stats, Usage};
pub use store::Store;
pub use tables::{CompleteWithOp, KeyRange, Table, Transaction};
pub use tenant::Tenant;
