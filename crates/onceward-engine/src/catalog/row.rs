//! Every redb value ends in a checksum of itself and its key.

use twox_hash::XxHash3_64;

use super::Fault;

const CHECKSUM_BYTES: usize = 8;

fn checksum(key: &[u8], value: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(key), value)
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
