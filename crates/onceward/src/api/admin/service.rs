//! The tool's requests on the store's socket, from both ends.

use std::path::Path;
use std::sync::Weak;

use onceward_core::{Blob, Error, ErrorKind, ProcessId, Result, Uncertain, codec};
use onceward_engine::Progress;

use super::{Request, Response, execute};
use crate::api::store::Store;
use crate::base::telemetry;
use crate::processes::listener::Service;
use crate::processes::tool::ToolConnection;
use crate::state::store::StoreState;

/// It holds the store only during a request, so that an idle tool does not keep it open.
impl Service for Weak<StoreState> {
    fn execute(&self, request: &[u8], progress: Progress) -> Result<Blob> {
        let closed = || Error::new(ErrorKind::Closed, "the store is closed");
        let store = Store(self.upgrade().ok_or_else(closed)?);
        let request: Request = codec::decode(request)?;
        let (change, response) = (request.change(), execute(&store, request, progress));
        if let Some(change) = change {
            telemetry::operator_changed(&change, &format!("{response:?}"));
        }
        Ok(codec::encode(&response?).as_slice().into())
    }

    fn has_open_claims(&self) -> bool {
        self.upgrade().is_some_and(|store| store.open_claims.count() > 0)
    }
}

/// The tool's end of the socket.
pub struct Client(ToolConnection);

impl Client {
    /// `None` if no process serves the directory.
    pub fn connect(directory: &Path) -> Result<Option<Self>> {
        Ok(ToolConnection::open(directory)?.map(Self))
    }

    /// The process that answers, if it shares the store with others.
    pub fn host(&self) -> Option<ProcessId> {
        self.0.host
    }

    /// Has the service carry out a request.
    pub fn call(&self, request: &Request, progress: &dyn Fn(u64, u64)) -> Result<Response> {
        let answered = self.0.call(&codec::encode(request), progress);
        codec::decode(
            &answered
                .map_err(|it| if request.change().is_some() { it.uncertain() } else { it })??,
        )
    }
}
