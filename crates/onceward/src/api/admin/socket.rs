//! The Unix socket in the store's directory, from both ends.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use onceward_core::{Error, ErrorKind, Result, Uncertain};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use super::wire::{self, GREETING, Reply};
use super::{Request, Response, execute};
use crate::api::store::Store;
use crate::state::store::StoreState;

const NAME: &str = "admin.sock";
const CONNECTIONS_MAX: usize = 16;
/// How long either end waits for the other to greet it or to take a message.
const PATIENCE: Duration = Duration::from_secs(10);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The socket's path, which is good while this lives.
struct Address {
    path: PathBuf,
    _directory: File,
}

impl Address {
    fn new(directory: &Path) -> io::Result<Self> {
        let opened = File::open(directory)?;
        // A socket's path may take only about 100 bytes, and this one is always short.
        let short = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd()));
        let directory = if short.is_dir() { short } else { std::path::absolute(directory)? };
        Ok(Self { path: directory.join(NAME), _directory: opened })
    }
}

/// Serves the socket until it is dropped. Only the holder of the directory's lock may make one.
pub(crate) struct Listener {
    address: Address,
    stopping: Arc<AtomicBool>,
}

impl Listener {
    pub(crate) fn start(directory: &Path, store: Weak<StoreState>) -> Result<Self> {
        let start = || {
            let (address, stopping) = (Address::new(directory)?, Arc::<AtomicBool>::default());
            let (listener, stop) = (bind(&address.path)?, stopping.clone());
            let thread = thread::Builder::new().name("onceward-admin".into());
            thread.spawn(move || accept(&listener, &store, &stop))?;
            Ok(Self { address, stopping })
        };
        start().map_err(|error| socket_error("listen on", directory, error))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stopping.store(true, SeqCst);
        // A connection wakes the thread, which then sees that it must end.
        let _ = UnixStream::connect(&self.address.path);
        let _ = fs::remove_file(&self.address.path);
    }
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    // One that a killed process left behind.
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    // Nobody can connect before `listen`, so there is no moment at which others could.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    rustix::net::listen(&socket, CONNECTIONS_MAX as i32)?;
    Ok(socket.into())
}

fn accept(listener: &UnixListener, store: &Weak<StoreState>, stopping: &AtomicBool) {
    let connections = Arc::new(());
    for stream in listener.incoming().take_while(|_| !stopping.load(SeqCst)) {
        match stream {
            Ok(stream) if Arc::strong_count(&connections) <= CONNECTIONS_MAX => {
                let (store, counted) = (store.clone(), connections.clone());
                let thread = thread::Builder::new().name("onceward-admin".into());
                let _ = thread.spawn(move || drop((serve(stream, &store), counted)));
            }
            Ok(_one_too_many) => {}
            // Out of descriptors, perhaps.
            Err(_) => thread::sleep(PROGRESS_INTERVAL),
        }
    }
}

/// Holds the store only during a request, so that an idle tool does not keep it open.
fn serve(stream: UnixStream, store: &Weak<StoreState>) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    let stream = Arc::new(stream);
    (&*stream).write_all(GREETING)?;
    loop {
        let request = wire::receive(&*stream)?;
        let Some(store) = store.upgrade().map(Store) else { return Ok(()) };
        let (listener, last_sent) = (stream.clone(), Mutex::new(Instant::now()));
        let progress = move |done, total| {
            let mut last_sent = last_sent.lock();
            if last_sent.elapsed() >= PROGRESS_INTERVAL {
                if wire::send(&*listener, &Reply::Progress { done, total }).is_err() {
                    // Later sends fail at once, and do not hold up the work.
                    let _ = listener.shutdown(std::net::Shutdown::Both);
                }
                *last_sent = Instant::now();
            }
        };
        let reply = match execute(&store, request, Arc::new(progress)) {
            Ok(response) => Reply::Done(response.into()),
            Err(error) => Reply::Failed(error.into()),
        };
        drop(store);
        wire::send(&*stream, &reply)?;
    }
}

fn socket_error(action: &str, directory: &Path, error: io::Error) -> Error {
    let message = format!("cannot {action} {:?}: {error}", directory.join(NAME));
    onceward_core::error::with_source(Error::new(ErrorKind::Io, message), error)
}

/// The tool's end of the socket.
#[derive(Debug)]
pub struct Client {
    stream: UnixStream,
    directory: PathBuf,
}

impl Client {
    /// `None` if nobody listens in the directory.
    pub fn connect(directory: &Path) -> Result<Option<Self>> {
        let connected =
            Address::new(directory).and_then(|address| UnixStream::connect(&address.path));
        let Ok(mut stream) = connected else { return Ok(None) };
        let mut greeting = [0; GREETING.len()];
        (stream.set_read_timeout(Some(PATIENCE)))
            .and_then(|()| stream.read_exact(&mut greeting))
            .and_then(|()| stream.set_read_timeout(None))
            .map_err(|error| socket_error("get an answer from", directory, error))?;
        if greeting != *GREETING {
            let message =
                "the service runs another release of onceward: use the tool of that release";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Some(Self { stream, directory: directory.into() }))
    }

    /// Has the service carry out a request.
    pub fn call(&self, request: &Request, progress: &dyn Fn(u64, u64)) -> Result<Response> {
        let broken = |error| socket_error("talk to", &self.directory, error);
        wire::send(&self.stream, request).map_err(broken)?;
        let unanswered =
            |error| if request.writes() { broken(error).uncertain() } else { broken(error) };
        loop {
            match wire::receive(&self.stream).map_err(unanswered)? {
                Reply::Progress { done, total } => progress(done, total),
                Reply::Done(response) => return Ok(*response),
                Reply::Failed(failure) => return Err(failure.into_error()),
            }
        }
    }
}
