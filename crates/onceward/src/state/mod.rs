//! What the handles of one store share: the backend, the open claims and those who wait for them.

mod fork;
pub(crate) mod keep_alive;
mod missing_key;
pub(crate) mod open_claims;
pub(crate) mod sent;
pub(crate) mod store;
pub(crate) mod waiters;
