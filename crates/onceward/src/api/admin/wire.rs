//! The socket's protocol: a greeting, then messages, each behind its length.

use std::io::{self, Read, Write};

use onceward_core::{Error, ErrorKind, Uncertain, codec, error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Response;

/// The number changes with any change to a message.
pub(super) const GREETING: &[u8; 16] = b"onceward admin 3";
/// Above a page that ends in the largest result.
const MESSAGE_BYTES_MAX: u32 = 128 << 20;

/// A request gets any number of `Progress`, and then one of the others.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Progress { done: u64, total: u64 },
    Done(Box<Response>),
    Failed(Failure),
}

/// An [`Error`] that can travel.
#[derive(Serialize, Deserialize)]
pub(super) struct Failure {
    /// Its place in `KINDS`.
    kind: u8,
    message: String,
    may_have_committed: bool,
    store_stopped: bool,
}

/// `ErrorKind` is public, and so does not derive an encoding that would have to be kept.
const KINDS: [ErrorKind; 19] = {
    use ErrorKind::*;
    [
        Io,
        InvalidInput,
        TooLarge,
        QuotaExceeded,
        StorageFull,
        ClaimLost,
        Conflict,
        Locked,
        NotAStore,
        NewerFormat,
        Damaged,
        Closed,
        TimedOut,
        Unavailable,
        Unsupported,
        Reentrant,
        Encoding,
        Encryption,
        Erased,
    ]
};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or_default() as u8,
            message: error::message(&error).into(),
            may_have_committed: error.may_have_committed(),
            store_stopped: error.store_stopped(),
        }
    }
}

impl Failure {
    pub(super) fn into_error(self) -> Error {
        let kind = KINDS.get(usize::from(self.kind)).copied().unwrap_or(ErrorKind::Io);
        let error = Error::new(kind, self.message);
        let error = if self.may_have_committed { error.uncertain() } else { error };
        if self.store_stopped { error::stopped(error) } else { error }
    }
}

pub(super) fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let bytes = codec::encode(message);
    stream.write_all(&u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_le_bytes())?;
    stream.write_all(&bytes)
}

pub(super) fn receive<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > MESSAGE_BYTES_MAX {
        return Err(io::Error::other(format!("a message is over {MESSAGE_BYTES_MAX} bytes")));
    }
    let mut bytes = Vec::new();
    stream.take(length.into()).read_to_end(&mut bytes)?;
    codec::decode(&bytes).map_err(io::Error::other)
}
