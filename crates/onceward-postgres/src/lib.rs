//! onceward's [`Store`] on PostgreSQL, for a service with several replicas.
//!
//! ```no_run
//! use onceward::{Fingerprint, Outcome};
//!
//! # #[tokio::main] async fn main() -> onceward::Result<()> {
//! let store = onceward_postgres::connect("postgres://app@db.internal/app?sslmode=require").await?;
//! let tenant = store.tenant("acct_42")?;
//! if let Outcome::Claimed(claim) = tenant.claim("order-1001", Fingerprint::of("body")).await? {
//!     claim.complete("receipt").await?;
//! }
//! # Ok(()) }
//! ```
//!
//! The store has a thread and a pool of its own, so it works on any executor or none. It has no
//! tables for [`complete_with`](onceward::Claim::complete_with): use [`CompleteIn`] with yours.

mod batch;
mod builder;
mod complete_in;
mod connection;
mod fault;
mod schema;
mod server;
mod sql;
mod tls;

pub use builder::Builder;
pub use complete_in::CompleteIn;
use onceward::{Op, Store};
/// The driver, whose transactions [`CompleteIn`] joins.
pub use tokio_postgres;

/// Connects with the default settings, and sets up the table. See [`Builder::connect`].
pub fn connect(url: impl AsRef<str>) -> Op<Store> {
    builder(url).connect()
}

/// The default settings for the server at `url`, to change. It may be a `postgres://` URL or a
/// string of `key=value` pairs.
pub fn builder(url: impl AsRef<str>) -> Builder {
    Builder::new(url.as_ref())
}
