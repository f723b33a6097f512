//! Every redb value ends in a checksum of itself and its key.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Fault;

const CHECKSUM_BYTES: usize = 8;

fn checksum(key: &[u8], value: &[u8]) -> u64 {
    xxh3_64_with_seed(value, xxh3_64(key))
}

/// Replaces `out` with the stored form of `value`, and returns its checksum.
pub(super) fn seal(key: &[u8], value: &[u8], out: &mut Vec<u8>) -> u64 {
    let checksum = checksum(key, value);
    out.clear();
    out.reserve(value.len() + CHECKSUM_BYTES);
    out.extend_from_slice(value);
    out.extend_from_slice(&checksum.to_le_bytes());
    checksum
}

/// The value and its checksum.
pub(super) fn unseal<'a>(key: &[u8], stored: &'a [u8]) -> Result<(&'a [u8], u64), Fault> {
    stored
        .split_last_chunk()
        .map(|(value, stored)| (value, u64::from_le_bytes(*stored)))
        .filter(|&(value, stored)| stored == checksum(key, value))
        .ok_or_else(|| Fault::Check("a row fails its checksum".into()))
}
