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
//! The store has a thread and a pool of its own, so it works on any executor or none, directly or
//! behind a pooler such as PgBouncer. For sqlx, use `onceward-sqlx`.
//!
//! To commit your own rows together with a result, pass a [`tokio_postgres::Transaction`] to
//! [`complete_and_commit`](onceward::Claim::complete_and_commit):
//!
//! ```no_run
//! use onceward::{Fingerprint, Outcome};
//!
//! # async fn pay(tenant: onceward::Tenant, client: &mut tokio_postgres::Client) -> Result<(), Box<dyn std::error::Error>> {
//! // If all the work is in the transaction, a recovered claim is as good as a new one.
//! if let Outcome::Claimed(claim) | Outcome::Recovered(claim) =
//!     tenant.claim("order-1001", Fingerprint::of("pay 10")).await?
//! {
//!     let transaction = client.transaction().await?;
//!     transaction.execute("INSERT INTO ledger (cents) VALUES (1000)", &[]).await?;
//!     claim.complete_and_commit(transaction, "receipt").await?;
//! }
//! # Ok(()) }
//! ```

mod builder;
mod connection;
mod connection_string;
mod hosts;
mod pool;
mod pooler;
mod savepoint;
mod tls;
mod transaction;
mod values;

pub use builder::Builder;
use onceward::{Op, Store};
/// The driver, whose transactions [`CompleteIn`] joins.
pub use tokio_postgres;
pub use transaction::CompleteIn;

/// Connects with the default settings, and sets up the table. See [`Builder::connect`].
pub fn connect(url: impl AsRef<str>) -> Op<Store> {
    builder(url).connect()
}

/// The default settings for the server at `url`, to change. It may be a `postgres://` URL or a
/// string of `key=value` pairs, as for `psql`. Of several hosts, the store uses the primary.
pub fn builder(url: impl AsRef<str>) -> Builder {
    Builder::new(url.as_ref())
}
