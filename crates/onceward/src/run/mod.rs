//! The typed, one-call form: fingerprint, claim, run, store, replay.

mod encoding;
mod exact;
pub(crate) mod failure;
mod handled;
pub(crate) mod many;
pub(crate) mod one;
pub(crate) mod outcome;
mod step;
