//! The one place that knows bincode. It encodes onceward's own structures, never callers' values.
//!
//! docs/format.md spells the encoding out and golden tests pin it, so the crate can be replaced
//! without a change of format.

use bincode::config::{self, Config};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Above the largest result plus the largest transaction.
const DECODE_BYTES_MAX: usize = 256 << 20;

const fn settings() -> impl Config {
    config::standard()
        .with_little_endian()
        .with_variable_int_encoding()
        .with_limit::<DECODE_BYTES_MAX>()
}

struct Append<'a>(&'a mut Vec<u8>);

impl bincode::enc::write::Writer for Append<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), bincode::error::EncodeError> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

/// Appends the encoding of `value` to `out`.
pub fn encode_into(value: &impl Serialize, out: &mut Vec<u8>) {
    bincode::serde::encode_into_writer(value, Append(out), settings())
        .expect("plain structures always encode into memory");
}

/// Encodes a run of small fields as bincode does, for records on the hot path. They
/// gather on the stack, so that their `Vec` is checked for room only once.
pub(crate) struct Fields<'a> {
    buffer: &'a mut FieldBuffer,
    length: usize,
}

/// Above the most that a record's small fields take.
pub(crate) type FieldBuffer = [u8; 144];

impl<'a> Fields<'a> {
    #[inline(always)]
    pub(crate) fn new(buffer: &'a mut FieldBuffer) -> Self {
        Self { buffer, length: 0 }
    }

    /// Adds bytes as they are.
    #[inline(always)]
    pub(crate) fn raw<const N: usize>(&mut self, bytes: [u8; N]) {
        self.buffer[self.length..self.length + N].copy_from_slice(&bytes);
        self.length += N;
    }

    /// Adds a number, or a length.
    #[inline(always)]
    pub(crate) fn number(&mut self, number: u64) {
        let (marker, width) = match number {
            0..=250 => return self.raw([number as u8]),
            0x1_0000_0000.. => (253, 8),
            0x1_0000.. => (252, 4),
            _ => (251, 2),
        };
        self.raw([marker]);
        self.raw(number.to_le_bytes());
        self.length -= 8 - width;
    }

    #[inline(always)]
    pub(crate) fn option(&mut self, number: Option<u64>) {
        self.raw([number.is_some().into()]);
        if let Some(number) = number {
            self.number(number);
        }
    }

    /// The same as [`array`].
    #[inline(always)]
    pub(crate) fn array<const N: usize>(&mut self, bytes: [u8; N]) {
        self.raw([N as u8]);
        self.raw(bytes);
    }

    #[inline(always)]
    pub(crate) fn append_to(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.buffer[..self.length]);
    }
}

/// The encoding of `value`.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::new();
    encode_into(value, &mut out);
    out
}

/// Decodes the value at the front of `bytes` and moves past it.
pub fn decode_next<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T> {
    let (value, length) =
        bincode::serde::borrow_decode_from_slice(bytes, settings()).map_err(|error| {
            Error::new(ErrorKind::Damaged, format!("stored bytes do not decode: {error}"))
        })?;
    *bytes = &bytes[length..];
    Ok(value)
}

/// The byte string that `encoded` starts with. A short one is found without the decoder.
#[inline]
pub fn leading_bytes(mut encoded: &[u8]) -> Result<&[u8]> {
    match encoded {
        &[length @ 0..=250, ref rest @ ..] if usize::from(length) <= rest.len() => {
            Ok(&rest[..length.into()])
        }
        _ => decode_next(&mut encoded),
    }
}

/// Decodes a value that takes up all of `bytes`.
pub fn decode<'a, T: Deserialize<'a>>(mut bytes: &'a [u8]) -> Result<T> {
    let value = decode_next(&mut bytes)?;
    if !bytes.is_empty() {
        return Err(Error::new(ErrorKind::Damaged, "stored bytes go on after their end"));
    }
    Ok(value)
}

/// For `#[serde(with)]`: a byte array as one run of bytes, which is far quicker than byte by byte.
pub(crate) mod array {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>, const N: usize>(
        deserializer: D,
    ) -> Result<[u8; N], D::Error> {
        <&[u8]>::deserialize(deserializer)?.try_into().map_err(D::Error::custom)
    }
}
