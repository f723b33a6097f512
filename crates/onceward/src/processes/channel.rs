//! Messages on a stream, each behind its length, and a thread's wait for them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Wake;
use std::time::Duration;

use onceward_core::codec;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LENGTH_BYTES: usize = 4;
/// About what a socket holds. A buffer that has grown beyond it shrinks when it is empty.
const BUFFER_BYTES: usize = 256 << 10;

/// Appends a message, and returns how many bytes that added.
pub(super) fn push_frame(out: &mut Vec<u8>, message: &impl Serialize) -> usize {
    let start = out.len();
    out.extend([0; LENGTH_BYTES]);
    codec::encode_into(message, out);
    let length = u32::try_from(out.len() - start - LENGTH_BYTES).unwrap_or(u32::MAX);
    out[start..start + LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    out.len() - start
}

/// For a stream that blocks.
pub(super) fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut frame = Vec::new();
    push_frame(&mut frame, message);
    stream.write_all(&frame)
}

/// Bytes that wait for a stream that does not block.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(BUFFER_BYTES);
        self.sent = 0;
    }

    /// Writes as much as the stream takes. A failure ends this direction, because answers are matched
    /// by their order and none may follow a gap. What the other end has sent can still be read.
    pub(super) fn flush(&mut self, mut stream: &UnixStream) {
        if self.is_empty() {
            return;
        }
        match unless_busy(stream.write(&self.bytes[self.sent..])) {
            Ok(written) => self.sent += written.unwrap_or_default(),
            Err(_) => {
                let _ = stream.shutdown(Shutdown::Write);
                self.sent = self.bytes.len();
            }
        }
        if self.sent == self.bytes.len() {
            self.clear();
        }
    }
}

fn unless_busy<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Bytes that were read, and not yet taken as messages. It grows only as they arrive.
#[derive(Default)]
pub(super) struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    /// Reads once, and says whether that gave any bytes. The stream's end is an error.
    pub(super) fn fill(&mut self, mut stream: impl Read) -> io::Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == 0 && self.buffer.len() != BUFFER_BYTES {
            self.buffer = vec![0; BUFFER_BYTES];
        } else if self.end == self.buffer.len() {
            self.buffer.resize(2 * self.end, 0);
        }
        match unless_busy(stream.read(&mut self.buffer[self.end..]))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Some(bytes) => self.end += bytes,
            None => return Ok(false),
        }
        Ok(true)
    }

    /// The next message and its length, if all of it has arrived.
    pub(super) fn next<T: DeserializeOwned>(
        &mut self,
        bytes_max: usize,
    ) -> io::Result<Option<(T, usize)>> {
        let Some((length, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*length) as usize;
        if length > bytes_max {
            let message = format!("a message is over {bytes_max} bytes");
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        let Some(frame) = rest.get(..length) else { return Ok(None) };
        let message = codec::decode(frame)
            .map_err(|_| io::Error::new(ErrorKind::InvalidData, "a message does not decode"))?;
        self.start += LENGTH_BYTES + length;
        Ok(Some((message, length)))
    }

    /// Waits for the next message on a stream that blocks, up to that stream's time-out.
    pub(super) fn receive<T: DeserializeOwned>(
        &mut self,
        stream: &mut impl Read,
        bytes_max: usize,
    ) -> io::Result<T> {
        loop {
            if let Some((message, _)) = self.next(bytes_max)? {
                return Ok(message);
            }
            if !self.fill(&mut *stream)? {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

/// Wakes a thread that waits for a socket.
pub(super) struct Wakeup {
    is_set: AtomicBool,
    sender: UnixStream,
    receiver: UnixStream,
}

impl Wakeup {
    pub(super) fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixStream::pair()?;
        Ok(Self { is_set: false.into(), sender, receiver })
    }

    pub(super) fn set(&self) {
        if !self.is_set.swap(true, SeqCst) {
            let _ = (&self.sender).write(&[0]);
        }
    }

    /// Waits until it is set, the socket is ready for one of `events`, or the time is over. Says
    /// whether the socket may have something to read.
    pub(super) fn wait(
        &self,
        socket: &UnixStream,
        events: PollFlags,
        at_most: Duration,
    ) -> io::Result<bool> {
        let mut polled = [PollFd::new(&self.receiver, PollFlags::IN), PollFd::new(socket, events)];
        // A socket that was closed is always ready, also for no events.
        let count = if events.is_empty() { 1 } else { 2 };
        let at_most = Timespec::try_from(at_most).ok();
        unless_busy(poll(&mut polled[..count], at_most.as_ref()).map_err(io::Error::from))?;
        if !polled[0].revents().is_empty() {
            (&self.receiver).read_exact(&mut [0])?;
            self.is_set.store(false, SeqCst);
        }
        Ok(!(polled[1].revents() - PollFlags::OUT).is_empty())
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.set();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.set();
    }
}
