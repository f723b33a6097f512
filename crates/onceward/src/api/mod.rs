//! The handles that users hold, and how a store is opened and closed.

mod admin;
pub(crate) mod builder;
pub(crate) mod close;
pub mod internal;
mod records;
mod run;
pub(crate) mod store;
pub(crate) mod tenant;
