//! onceward's [`Store`] on Redis or Valkey, version 7 or later: one server, a primary that Sentinels
//! watch, or a cluster.
//!
//! ```no_run
//! use onceward::{Fingerprint, Outcome};
//!
//! # #[tokio::main] async fn main() -> onceward::Result<()> {
//! let store = onceward_redis::connect("redis://cache.internal:6379").await?;
//! let tenant = store.tenant("acct_42")?;
//! if let Outcome::Claimed(claim) = tenant.claim("order-1001", Fingerprint::of("body")).await? {
//!     claim.complete("receipt").await?;
//! }
//! # Ok(()) }
//! ```
//!
//! The server needs `appendonly yes`, `appendfsync always` and `maxmemory-policy noeviction`, and
//! one that is known to lack them is refused. Behind Sentinel or in a cluster, a write is
//! acknowledged once every replica that is not marked down has it, so a failover loses none. With
//! any other kind of failover, [say how many replicas to wait for](Builder::wait_for).

mod address;
mod batch;
mod builder;
mod check;
mod client;
mod connection;
mod keyspace;
mod log;
mod names;
mod replicas;
mod script;
mod server;
mod tolerance;
mod value;

pub use builder::Builder;
use onceward::{Op, Store};
pub use replicas::Replicas;

/// Connects with the default settings. See [`Builder::connect`].
pub fn connect(url: impl AsRef<str>) -> Op<Store> {
    builder(url).connect()
}

/// The default settings for the server at `url`, to change. `rediss://` uses TLS, with the system's
/// root certificates. If the server is a node of a cluster, the store uses the whole cluster.
///
/// For Sentinel, write `redis+sentinel://user:password@host:port,host:port/name/database`, or
/// `rediss+sentinel://`. Only the hosts and the primary's name are required. The Sentinels' own
/// login goes in the parameters `sentinel_username` and `sentinel_password`.
pub fn builder(url: impl AsRef<str>) -> Builder {
    Builder::new(url.as_ref())
}
