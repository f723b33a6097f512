//! What the operator's tool asks of a store: directly, or through the process that hosts it.

mod needed_keys;
mod request;
#[cfg(unix)]
mod service;

pub use needed_keys::NeededKey;
pub use request::{Request, Response, Snapshot, TenantUsage, WireResolution, execute};
#[cfg(unix)]
pub use service::Client;
