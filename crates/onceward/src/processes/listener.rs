//! Accepting connections, each on a thread of its own, and serving those of the tool.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use onceward_core::{Blob, Error, ErrorKind, Result};
use onceward_engine::{Progress, spawn};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use super::channel::{Inbox, send};
use super::host::Host;
use super::socket::{Address, socket_error};
use super::wire::{
    Admission, CallId, FromHost, GREETING, Hello, MESSAGE_BYTES_MAX, PATIENCE, ToHost,
};
use crate::base::telemetry;

const CONNECTIONS_MAX: usize = 256;
const HELLO_BYTES_MAX: usize = 1024;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The store above the backend.
pub(crate) trait Service: Send + Sync {
    /// Carries out an encoded request of the tool.
    fn execute(&self, request: &[u8], progress: Progress) -> Result<Blob>;

    /// Whether this process may still be at work under a claim.
    fn has_open_claims(&self) -> bool;
}

/// It is filled once the store is open, which is after its backend has begun to listen.
pub(crate) type ServiceSlot = Arc<OnceLock<Box<dyn Service>>>;

/// Serves the socket until it is dropped. Only the holder of the directory's lock may make one.
pub(crate) struct Listener {
    address: Address,
    served: Arc<Served>,
    /// Shutting it down wakes the thread that accepts.
    stop: UnixStream,
}

struct Served {
    service: ServiceSlot,
    host: Option<Arc<Host>>,
    /// `None` once the listener is dropped.
    connections: Mutex<Option<Vec<Weak<UnixStream>>>>,
}

impl Listener {
    /// Without a `host`, it serves only the tool.
    pub(crate) fn start(
        directory: &Path,
        service: ServiceSlot,
        host: Option<Arc<Host>>,
    ) -> Result<Self> {
        let bind = || {
            let (address, stop) = (Address::new(directory)?, UnixStream::pair()?);
            Ok((address.bind()?, address, stop))
        };
        let (socket, address, (stop, stopped)) =
            bind().map_err(|error| socket_error("listen on", directory, error))?;
        let served = Arc::new(Served { service, host, connections: Some(Vec::new()).into() });
        let listener = Self { address, served: served.clone(), stop };
        spawn("onceward-listener", move || served.accept(&socket, &stopped)).and(Ok(listener))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.address.unbind();
        let connections = self.served.connections.lock().take().into_iter().flatten();
        // Guests then look for the next host. The tool still gets the answer that it waits for.
        for stream in connections.filter_map(|stream| stream.upgrade()) {
            let _ = stream.shutdown(Shutdown::Read);
        }
        let _ = self.stop.shutdown(Shutdown::Both);
    }
}

impl Served {
    fn accept(self: Arc<Self>, socket: &UnixListener, stopped: &UnixStream) {
        loop {
            let mut polled =
                [PollFd::new(socket, PollFlags::IN), PollFd::new(stopped, PollFlags::IN)];
            let accepted =
                poll(&mut polled, None).map_err(io::Error::from).and_then(|_| socket.accept());
            let mut connections = self.connections.lock();
            let Some(open) = &mut *connections else { return };
            open.retain(|stream| stream.strong_count() > 0);
            match accepted {
                Ok((stream, _)) => {
                    let (served, stream) = (self.clone(), Arc::new(stream));
                    let is_too_many = open.len() >= CONNECTIONS_MAX;
                    // A few more get an error that says so, and the rest are only closed.
                    if open.len() < CONNECTIONS_MAX + 16 {
                        open.push(Arc::downgrade(&stream));
                        let _ = spawn("onceward-host", move || served.serve(&stream, is_too_many));
                    }
                }
                // Out of descriptors, perhaps.
                Err(_) => {
                    drop(connections);
                    std::thread::sleep(PROGRESS_INTERVAL);
                }
            }
        }
    }

    fn serve(&self, stream: &Arc<UnixStream>, is_too_many: bool) {
        if let Err(error) = self.greet_and_serve(stream, is_too_many)
            && error.kind() == io::ErrorKind::InvalidData
        {
            telemetry::connection_failed(&error);
        }
        // A child that is being started may share the descriptor, and would keep it open.
        let _ = stream.shutdown(Shutdown::Both);
    }

    fn greet_and_serve(&self, stream: &Arc<UnixStream>, is_too_many: bool) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        (&**stream).write_all(GREETING)?;
        let mut inbox = Inbox::default();
        let refuse = |kind, why: &str| send(stream, &Admission::Err(Error::new(kind, why).into()));
        match (inbox.receive(&mut &**stream, HELLO_BYTES_MAX)?, &self.host) {
            _ if is_too_many => refuse(
                ErrorKind::Unavailable,
                &format!("the store has {CONNECTIONS_MAX} guests already"),
            ),
            (Hello::Tool, host) => {
                send(stream, &Admission::Ok(host.as_ref().map(|host| host.welcome())))?;
                stream.set_read_timeout(None)?;
                self.serve_tool(stream, inbox)
            }
            (Hello::Guest(process, settings), Some(host)) => {
                host.serve(stream, inbox, process, settings)
            }
            (Hello::Guest(..), None) => refuse(
                ErrorKind::Locked,
                "the store is held by a process that did not open it with multi_process(true)",
            ),
        }
    }

    fn serve_tool(&self, stream: &Arc<UnixStream>, mut inbox: Inbox) -> io::Result<()> {
        while let ToHost::Tool(request) = inbox.receive(&mut &**stream, MESSAGE_BYTES_MAX)? {
            let (tool, last_sent) = (stream.clone(), Mutex::new(Instant::now()));
            let progress = move |done, total| {
                let mut last_sent = last_sent.lock();
                if last_sent.elapsed() >= PROGRESS_INTERVAL {
                    if send(&tool, &FromHost::Working { done, total }).is_err() {
                        // Later sends fail at once, and do not hold up the work.
                        let _ = tool.shutdown(Shutdown::Both);
                    }
                    *last_sent = Instant::now();
                }
            };
            let answer = match self.service.get() {
                Some(service) => service.execute(&request, Arc::new(progress)),
                None => Err(Error::new(ErrorKind::Unavailable, "the service is still starting")),
            };
            send(
                stream,
                &FromHost::Answer(CallId::default(), answer.map(Some).map_err(Into::into)),
            )?;
        }
        Ok(())
    }
}
