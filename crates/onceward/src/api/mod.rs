//! The handles that users hold, and how a store is opened and closed.

mod admin;
pub(crate) mod builder;
pub(crate) mod close;
pub mod internal;
#[cfg(unix)]
mod open;
#[cfg(not(unix))]
#[path = "open_without_sockets.rs"]
mod open;
mod records;
mod run;
pub(crate) mod store;
pub(crate) mod tenant;
