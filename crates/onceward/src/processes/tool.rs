//! The tool's end of the socket.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use onceward_core::{Blob, ProcessId, Result};
use parking_lot::Mutex;

use super::channel::send;
use super::presence::live_processes;
use super::socket::{Connection, socket_error};
use super::wire::{FromHost, Hello, MESSAGE_BYTES_MAX, PATIENCE, ToHost};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct ToolConnection {
    connection: Mutex<Connection>,
    directory: PathBuf,
    pub(crate) host: Option<ProcessId>,
}

impl ToolConnection {
    /// `None` if no process serves the directory. Between two hosts it waits for the next.
    pub(crate) fn open(directory: &Path) -> Result<Option<Self>> {
        let began = Instant::now();
        loop {
            if let Some(mut connection) = Connection::open(directory, PATIENCE)?
                && let Some(welcome) = connection.introduce(directory, &Hello::Tool)?
            {
                // A request such as a purge can take long, and say nothing meanwhile.
                let waits = connection.stream.set_read_timeout(None);
                waits.map_err(|error| socket_error("talk to", directory, error))?;
                let (connection, host) = (connection.into(), welcome.map(|it| it.host));
                return Ok(Some(Self { connection, directory: directory.into(), host }));
            }
            let is_shared = live_processes(directory).is_ok_and(|live| !live.is_empty());
            if !is_shared || began.elapsed() >= PATIENCE {
                return Ok(None);
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    /// The outer error is the connection's, which leaves it open whether the request was carried out.
    pub(crate) fn call(&self, request: &[u8], progress: &dyn Fn(u64, u64)) -> Result<Result<Blob>> {
        let Connection { stream, inbox } = &mut *self.connection.lock();
        let mut exchange = || {
            send(stream, &ToHost::Tool(request.into()))?;
            loop {
                match inbox.receive(&mut &*stream, MESSAGE_BYTES_MAX) {
                    Ok(FromHost::Working { done, total }) => progress(done, total),
                    Ok(FromHost::Answer(_, Ok(Some(response)))) => return Ok(Ok(response)),
                    Ok(FromHost::Answer(_, Err(failure))) => return Ok(Err(failure.into())),
                    Ok(_) => return Err(io::ErrorKind::InvalidData.into()),
                    Err(error) => return Err(error),
                }
            }
        };
        exchange().map_err(|error| socket_error("talk to", &self.directory, error))
    }
}
