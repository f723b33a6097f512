//! Claiming a key, and what its owner can do.

mod atomic;
mod attempt;
pub(crate) mod batch;
mod commit;
mod contest;
mod guard;
mod keep_alive;
mod outcome;
mod ownership;
mod replay;
mod request;
mod steps;
mod waiters;

pub use atomic::{Atomic, AtomicOp};
pub use attempt::Attempt;
pub use batch::ClaimManyOp;
pub use commit::SqlTransaction;
pub use guard::Claim;
pub(crate) use keep_alive::KeepAlive;
pub use outcome::{Busy, Mismatch, Outcome, Stored};
pub(crate) use ownership::Ownership;
pub use request::{Answer, ClaimOp};
pub(crate) use request::{Options, reconcile, takeover};
pub(crate) use waiters::Waiters;
