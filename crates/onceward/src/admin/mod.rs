//! What the operator's tool asks of a store: directly, or through a running service's socket.

mod request;
mod socket;
mod wire;

pub use request::{Request, Response, Settlement, Snapshot, execute};
pub use socket::Client;
pub(crate) use socket::Listener;
