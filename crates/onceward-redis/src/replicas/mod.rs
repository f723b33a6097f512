//! Holding an answer back until the replicas that could be promoted have what it rests on.
//!
//! A write learns its place in the primary's stream (`stream.rs`), and waits (`waiter.rs`). A probe
//! (`probe.rs`) finds out how far the replicas are, for all writes that wait. It goes by a roster
//! (`roster.rs`), which the cluster or the Sentinels (`sentinels.rs`) give.

mod check;
mod policy;
mod probe;
mod roster;
mod sentinels;
mod stream;
mod waiter;

pub use policy::Replicas;
pub(crate) use policy::{Answer, Failover, Policy};
pub(crate) use probe::Prober;
pub(crate) use waiter::Waiter;
