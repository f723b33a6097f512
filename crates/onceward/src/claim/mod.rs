//! Claiming a key, and what its owner can do.
//!
//! `request.rs` holds a claim's options, and `pending.rs` connects the state machine to the store.
//! `single.rs` and `batch.rs` drive it. The owner gets the guard in `guard.rs`.

pub(crate) mod attempt;
pub(crate) mod batch;
pub(crate) mod batch_op;
pub(crate) mod endings;
pub(crate) mod guard;
pub(crate) mod outcome;
pub(crate) mod ownership;
pub(crate) mod pending;
mod replay;
pub(crate) mod request;
pub(crate) mod single;
pub(crate) mod sql;
mod steps;
