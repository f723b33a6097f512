//! A record in an archive file: its length, two checks, and its encoding.
//!
//! Both checks cover the file's number and the offset, so a frame is valid in one place only.

use onceward_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

pub(crate) const FRAME_HEAD_BYTES: usize = 4 + 2 + 8;
/// No frame starts at or after this offset of a file.
pub(crate) const FILE_BYTES_MAX: u64 = 128 << 20;

/// Names an archive file. A store counts up from a random number, so no two files share one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct FileNumber(pub(crate) u64);

impl FileNumber {
    const PREFIX: &str = "results-";

    pub(crate) fn name(self) -> String {
        format!("{}{:016x}", Self::PREFIX, self.0)
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        let number = Self(u64::from_str_radix(name.strip_prefix(Self::PREFIX)?, 16).ok()?);
        (number.name() == name).then_some(number)
    }

    pub(crate) fn to_key(self) -> [u8; 8] {
        self.0.to_be_bytes()
    }

    pub(crate) fn from_key(key: &[u8]) -> Result<Self> {
        Ok(Self(u64::from_be_bytes(key.try_into().map_err(|_| bad_key())?)))
    }
}

/// Where a frame starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Location {
    pub(crate) file: FileNumber,
    pub(crate) offset: u32,
}

impl Location {
    pub(crate) fn to_key(self) -> [u8; 12] {
        let mut key = [0; 12];
        key[..8].copy_from_slice(&self.file.to_key());
        key[8..].copy_from_slice(&self.offset.to_be_bytes());
        key
    }

    pub(crate) fn from_key(key: &[u8]) -> Result<Self> {
        let (file, offset) = key.split_last_chunk().ok_or_else(bad_key)?;
        Ok(Self { file: FileNumber::from_key(file)?, offset: u32::from_be_bytes(*offset) })
    }

    fn check(self, length: u32) -> u64 {
        XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(&self.to_key()), &length.to_le_bytes())
    }
}

fn bad_key() -> Error {
    Error::new(ErrorKind::Damaged, "a key in the catalog has the wrong length")
}

/// Appends the frame of an encoded record that will lie at `location`.
pub(crate) fn encode_into(location: Location, record: &[u8], out: &mut Vec<u8>) {
    let length = record.len() as u32;
    let place_check = location.check(length);
    out.extend_from_slice(&length.to_le_bytes());
    out.extend_from_slice(&(place_check as u16).to_le_bytes());
    out.extend_from_slice(&(XxHash3_64::oneshot(record) ^ place_check).to_le_bytes());
    out.extend_from_slice(record);
}

/// The encoded record of the frame that `bytes` start with, if that frame is intact.
pub(crate) fn decode(location: Location, bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (length_check, rest) = rest.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let length = u32::from_le_bytes(*length);
    let place_check = location.check(length);
    // The short check lets a salvage try every offset without hashing a record at each.
    let record = rest
        .get(..length as usize)
        .filter(|_| (place_check as u16).to_le_bytes() == *length_check)?;
    ((XxHash3_64::oneshot(record) ^ place_check).to_le_bytes() == *checksum).then_some(record)
}
