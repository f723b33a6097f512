//! What everything else builds on: operations, limits, policies and what is counted.

pub(crate) mod downstream;
pub(crate) mod executor;
pub(crate) mod limits;
pub(crate) mod op;
pub(crate) mod policy;
pub(crate) mod reentry;
pub(crate) mod stats;
pub(crate) mod telemetry;
