//! What the operator's tool asks of a store: directly, or through a running service's socket.

mod request;
#[cfg(unix)]
mod socket;
#[cfg(unix)]
mod wire;

pub use request::{Request, Response, Snapshot, TenantUsage, WireResolution, execute};
#[cfg(unix)]
pub use socket::Client;
#[cfg(unix)]
pub(crate) use socket::Listener;

/// Windows has no admin socket. The option does nothing there, so that a service which sets it can
/// still be developed on Windows.
#[cfg(not(unix))]
pub(crate) struct Listener;

#[cfg(not(unix))]
impl Listener {
    pub(crate) fn start(
        _: &std::path::Path,
        _: std::sync::Weak<crate::state::store::StoreState>,
    ) -> onceward_core::Result<Self> {
        Ok(Self)
    }
}
