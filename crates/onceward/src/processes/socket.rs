//! The Unix socket in the store's directory.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use onceward_core::error::with_source;
use onceward_core::{Error, ErrorKind, Result};
use onceward_engine::SOCKET;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use super::channel::{Inbox, send};
use super::wire::{Admission, GREETING, Hello, MESSAGE_BYTES_MAX, Welcome};

const BACKLOG: i32 = 1024;

/// The socket's path, which is good while this lives.
pub(super) struct Address {
    path: PathBuf,
    _directory: File,
}

impl Address {
    pub(super) fn new(directory: &Path) -> io::Result<Self> {
        let opened = File::open(directory)?;
        // A socket's path may take only about 100 bytes, and this one is always short.
        let short = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd()));
        let directory = if short.is_dir() { short } else { std::path::absolute(directory)? };
        Ok(Self { path: directory.join(SOCKET), _directory: opened })
    }

    /// Only the holder of the directory's lock may call this. The listener does not block.
    pub(super) fn bind(&self) -> io::Result<UnixListener> {
        // One that a killed process left behind.
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.file_type().is_socket()) {
            fs::remove_file(&self.path)?;
        }
        let socket = new_socket()?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(&self.path)?)?;
        // Nobody can connect before `listen`, so there is no moment at which others could.
        fs::set_permissions(&self.path, Permissions::from_mode(0o600))?;
        give_to_the_stores_user(&self.path)?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(socket.into())
    }

    pub(super) fn unbind(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// It does not block, so that connecting to a frozen host never hangs.
fn new_socket() -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    let socket = {
        let flags = rustix::net::SocketFlags::CLOEXEC;
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?
    };
    #[cfg(not(target_os = "linux"))]
    let socket = {
        let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
        rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
        socket
    };
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

/// A job may run as root, and the service must still be able to use what it creates in the directory.
pub(super) fn give_to_the_stores_user(path: &Path) -> io::Result<()> {
    let journal = fs::metadata(path.with_file_name("journal"))?;
    if journal.uid() != 0 && fs::symlink_metadata(path)?.uid() == 0 {
        std::os::unix::fs::lchown(path, Some(journal.uid()), Some(journal.gid()))?;
    }
    Ok(())
}

pub(super) fn socket_error(action: &str, directory: &Path, error: io::Error) -> Error {
    let message = format!("cannot {action} {:?}: {error}", directory.join(SOCKET));
    with_source(Error::new(ErrorKind::Io, message), error)
}

/// A connection to a host that speaks this protocol.
pub(super) struct Connection {
    pub(super) stream: UnixStream,
    pub(super) inbox: Inbox,
}

impl Connection {
    /// `None` if nobody listens in the directory, or the host was leaving. Each read and write waits
    /// for `patience` at most.
    pub(super) fn open(directory: &Path, patience: Duration) -> Result<Option<Self>> {
        let mut greeting = [0; GREETING.len()];
        let mut connect = || {
            let (address, socket) = (Address::new(directory)?, new_socket()?);
            rustix::net::connect(&socket, &SocketAddrUnix::new(&address.path)?)?;
            let mut stream = UnixStream::from(socket);
            stream.set_nonblocking(false)?;
            stream.set_read_timeout(Some(patience))?;
            stream.set_write_timeout(Some(patience))?;
            stream.read_exact(&mut greeting).map(|()| stream)
        };
        let Some(stream) = unless_gone(directory, connect())? else { return Ok(None) };
        if greeting != *GREETING {
            let message = format!(
                "the store at {directory:?} is held by another release of onceward, which only the \
                 tool and the services of that release can talk to"
            );
            return Err(Error::new(ErrorKind::Locked, message));
        }
        Ok(Some(Self { stream, inbox: Inbox::default() }))
    }

    /// The outer `None` is for a host that was leaving.
    pub(super) fn introduce(
        &mut self,
        directory: &Path,
        hello: &Hello,
    ) -> Result<Option<Option<Welcome>>> {
        let answered = send(&self.stream, hello)
            .and_then(|()| self.inbox.receive::<Admission>(&mut &self.stream, MESSAGE_BYTES_MAX));
        unless_gone(directory, answered)?.transpose().map_err(Error::from)
    }
}

fn unless_gone<T>(directory: &Path, result: io::Result<T>) -> Result<Option<T>> {
    use io::ErrorKind::*;
    result.map(Some).or_else(|error| match error.kind() {
        NotFound | NotADirectory | ConnectionRefused | ConnectionReset | BrokenPipe
        | UnexpectedEof | Interrupted => Ok(None),
        WouldBlock | TimedOut => {
            let message =
                format!("the process that holds the store at {directory:?} does not answer");
            Err(Error::new(ErrorKind::Unavailable, message))
        }
        _ => Err(socket_error("connect to", directory, error)),
    })
}
