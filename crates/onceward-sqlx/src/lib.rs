//! onceward's [`Store`] on your own sqlx pool, for a service with several replicas.
//!
//! Pass a [`sqlx::Transaction`] to [`complete_and_commit`](onceward::Claim::complete_and_commit),
//! and your rows and the result are stored together or not at all.
//!
//! ```no_run
//! use onceward::{Fingerprint, Outcome};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = sqlx::PgPool::connect("postgres://app@db.internal/app").await?;
//! let store = onceward_sqlx::connect(&pool).await?;
//! let tenant = store.tenant("acct_42")?;
//!
//! // All the work is in the transaction, so a recovered claim is as good as a new one.
//! if let Outcome::Claimed(claim) | Outcome::Recovered(claim) =
//!     tenant.claim("order-1001", Fingerprint::of("pay 10")).await?
//! {
//!     let mut transaction = pool.begin().await?;
//!     sqlx::query("INSERT INTO ledger (cents) VALUES (1000)").execute(&mut *transaction).await?;
//!     claim.complete_and_commit(transaction, "receipt").await?;
//! }
//! # Ok(()) }
//! ```
//!
//! The store leaves no setting and no prepared statement on a connection, so it also works behind a
//! pooler such as PgBouncer. Its table is that of `onceward-postgres`, and replicas may use either.

mod builder;
mod driver;
mod transaction;
mod values;

pub use builder::Builder;
use onceward::{Op, Store};
/// The driver.
pub use sqlx;

/// Opens a store with the default settings, and sets up the table. See [`Builder::connect`].
pub fn connect(pool: &sqlx::PgPool) -> Op<Store> {
    builder(pool).connect()
}

/// The default settings for a store on `pool`, to change.
///
/// If your handlers can hold all of the pool's connections for seconds, give the store a second,
/// small pool. Otherwise its renewals wait behind them, and live claims can be lost.
pub fn builder(pool: &sqlx::PgPool) -> Builder {
    Builder::new(pool.clone())
}
