//! The socket's protocol: a greeting, then messages, each behind its length.

use std::io::{self, Read, Write};

use onceward_core::{ErrorKind, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Response;

/// The number changes with any change to a message.
pub(super) const GREETING: &[u8; 16] = b"onceward admin 1";
/// Above a page that ends in the largest result.
const MESSAGE_BYTES_MAX: u32 = 128 << 20;

/// A request gets any number of `Progress`, and then one of the others.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Progress {
        done: u64,
        total: u64,
    },
    Done(Box<Response>),
    /// The kind is its place in `KINDS`.
    Failed {
        kind: u8,
        message: String,
    },
}

/// The kinds that the tool tells apart. Any other travels as the first.
pub(super) const KINDS: [ErrorKind; 6] = [
    ErrorKind::Io,
    ErrorKind::Damaged,
    ErrorKind::InvalidInput,
    ErrorKind::TooLarge,
    ErrorKind::Conflict,
    ErrorKind::Locked,
];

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
