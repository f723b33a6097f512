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

mod api;
mod base;
mod claim;
mod codec;
#[cfg(unix)]
mod processes;
mod reconciler;
mod records;
mod run;
mod state;
mod tables;

pub use api::builder::{Builder, Durability};
pub use api::close::CloseOp;
#[doc(hidden)]
pub use api::internal;
pub use api::store::Store;
pub use api::tenant::Tenant;
pub use base::downstream::DownstreamKeys;
pub use base::op::Op;
pub use base::policy::{Policy, Quota};
pub use base::stats::{Stats, Usage};
pub use claim::attempt::Attempt;
pub use claim::batch_op::ClaimManyOp;
pub use claim::guard::Claim;
pub use claim::outcome::{Busy, Mismatch, Outcome, Stored};
pub use claim::request::ClaimOp;
pub use claim::sql::SqlTransaction;
#[cfg(feature = "encryption")]
pub use codec::encryption::Keyring;
pub use codec::record::{Record, Status, StepRecord, StepStatus};
pub use onceward_core::{Error, ErrorKind, Fingerprint, FingerprintBuilder, ManualClock, Result};
pub use reconciler::{Reconciler, Work};
pub use records::import::Imported;
pub use records::listing::{Cursor, Page};
pub use records::purge::Purged;
pub use records::resolve::Resolution;
pub use run::failure::{Failure, FailureKind};
pub use run::many::RunManyOp;
pub use run::one::RunOp;
pub use run::outcome::{Ran, Refusal, RunError};
pub use tables::atomic::{Atomic, AtomicOp};
pub use tables::complete_with::CompleteWithOp;
pub use tables::range::KeyRange;
pub use tables::table::Table;
pub use tables::transaction::Transaction;
