//! The caller's own byte tables, committed together with a result.

pub(crate) mod atomic;
pub(crate) mod cancelled;
mod commit;
pub(crate) mod complete_with;
pub(crate) mod range;
pub(crate) mod table;
mod thread;
pub(crate) mod transaction;
