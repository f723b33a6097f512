//! What onceward's shared backends have in common: a runtime of their own, time-outs and retries,
//! the order of calls on a key, batches, and approximate quotas. A driver implements [`Server`].
//!
//! **Internal.** Anything here may change in any release.

mod backend;
mod batch;
mod call;
mod client;
mod doubts;
mod encryption_mark;
mod order;
mod retry;
mod row;
mod runtime;
mod server;
mod settings;
#[cfg(feature = "tls")]
pub mod tls;
mod unused_claims;
mod upkeep;
mod usage_count;
mod write;

pub use backend::{Remote, connect};
pub use doubts::ExpiredDoubts;
pub use row::{Row, Tallied, read_record};
pub use server::{Condition, Fault, Lane, Prospect, Server, Tally, Tried};
pub use settings::{Settings, Timeout};
