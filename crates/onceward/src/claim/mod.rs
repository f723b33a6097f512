//! Claiming a key, and what its owner can do.

mod attempt;
mod commit;
mod contest;
mod guard;
mod keep_alive;
mod outcome;
mod ownership;
mod request;
mod waiters;

pub use attempt::Attempt;
pub use commit::SqlTransaction;
pub use guard::Claim;
pub(crate) use keep_alive::KeepAlive;
pub use outcome::{Busy, Mismatch, Outcome, Stored};
pub use request::{Answer, ClaimOp};
pub(crate) use waiters::Waiters;
