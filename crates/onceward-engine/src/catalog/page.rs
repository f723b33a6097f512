//! A 13-bit check in the spare bits of each redb page's first two bytes.
//!
//! redb trusts the pages it reads. A rotten one can make it allocate gigabytes, or panic twice and
//! so abort the process, which no `catch_unwind` can stop. This keeps such pages from reaching it.
//! Right answers do not rest on so few bits: they rest on the 64-bit checksum of each row.
//!
//! redb does not promise this layout, or that it reads and writes one page a call, so its version
//! is pinned exactly.

use std::cell::Cell;

use twox_hash::XxHash3_64;

const LEAF: u8 = 1;
const BRANCH: u8 = 2;
const KIND_BITS: u16 = 0b11;
/// redb's second byte is padding: 0, or 0xff in its debug builds.
const PADDED_BIT: u16 = 0b100;

thread_local! {
    static READING_OWN_ROWS: Cell<bool> = const { Cell::new(false) };
}

/// Lets rotten leaves through while `read` runs. Our rows have their own checksums, which fail one
/// key, whereas a failed read would make redb give up on the whole file.
pub(super) fn with_own_rows<T>(read: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            READING_OWN_ROWS.set(self.0);
        }
    }
    let _restore = Restore(READING_OWN_ROWS.replace(true));
    read()
}

fn tag(offset: u64, flags: u16, body: &[u8]) -> u16 {
    XxHash3_64::oneshot_with_seed(offset | u64::from(flags), body) as u16
        & !(KIND_BITS | PADDED_BIT)
        | flags
}

/// The page as it goes to disk, unless it is no page that redb is known to write.
pub(super) fn seal(offset: u64, page: &[u8]) -> Option<Vec<u8>> {
    let [kind @ (LEAF | BRANCH), padding @ (0 | 0xff), body @ ..] = page else { return None };
    let flags = u16::from(*kind) | u16::from(*padding) & PADDED_BIT;
    Some([&tag(offset, flags, body).to_le_bytes(), body].concat())
}

/// Restores the page as redb wrote it, and says whether redb may have it.
pub(super) fn unseal(offset: u64, page: &mut [u8]) -> bool {
    let [kind, padding, body @ ..] = page else { return false };
    let stored = u16::from_le_bytes([*kind, *padding]);
    *kind = (stored & KIND_BITS) as u8;
    *padding = if stored & PADDED_BIT == 0 { 0 } else { 0xff };
    (*kind == LEAF && READING_OWN_ROWS.get())
        || stored == tag(offset, stored & (KIND_BITS | PADDED_BIT), body)
}
