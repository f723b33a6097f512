//! What every other folder builds on.

pub(crate) mod clock;
pub(crate) mod config;
pub(crate) mod fault;
pub(crate) mod identity;
pub(crate) mod pool;
pub(crate) mod sync;
pub(crate) mod telemetry;
pub(crate) mod workers;
