//! Records as an operator works on them: listing, resolving, purging and moving.

mod erase;
mod forget;
pub(crate) mod import;
pub(crate) mod import_rows;
pub(crate) mod listing;
pub(crate) mod purge;
pub(crate) mod resolve;
