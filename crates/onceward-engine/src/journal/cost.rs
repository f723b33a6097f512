//! The disk space that writes will need at their checkpoint. The journal takes a write only if the
//! reserve holds that much, so a full disk refuses a write and never fails a checkpoint.
//!
//! The figures are meant to be too high. redb copies each page that it changes, so a small write to
//! the catalog can cost far more than its own bytes.

use std::ops::{Add, Sub};

use crate::catalog::PAGE_BYTES;

/// For a change to one row: a copy of its page, a split of that page, and a copy of their parent.
const ROW_CHANGE_BYTES: u64 = 3 * PAGE_BYTES;
/// For the files of a checkpoint's windows: their padding, and the pages of their new directory rows.
const WINDOWS_BYTES: u64 = 24 * (PAGE_BYTES + ROW_CHANGE_BYTES);
/// For the pages that every commit changes, through the commits of a close and the next opening.
const COMMITS_BYTES: u64 = 48 * PAGE_BYTES;
/// A frame's head, and a directory row of its own.
const RECORD_OVERHEAD_BYTES: u64 = 128;
/// Pages may be half empty, and large rows are rounded up to a power of two.
const CATALOG_BYTES_PER_BYTE: u64 = 3;

/// What some writes leave for upkeep to do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    /// What they add to the archive and the catalog.
    pub(crate) bytes: u64,
    /// Writes to keys, each of which may change a claim in the catalog.
    pub(crate) keys: u64,
    /// Changes to table rows and directory rows.
    pub(crate) rows: u64,
    /// What they replace, whose space only their checkpoint can free.
    pub(crate) replaced_bytes: u64,
    /// Writes that [erase](onceward_core::rules::erases) something.
    pub(crate) erasures: u64,
}

/// How much of the reserve a write may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// It must leave a quarter of the reserve's usual size for the results of open claims.
    Low,
    /// It finishes admitted work or frees space, and must leave only what an opening needs.
    High,
    /// It is the store's own tiny write, and is never refused.
    Always,
}

/// What a write asks of the ring and of the reserve.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(crate) ring_bytes: u64,
    pub(crate) cost: Cost,
    pub(crate) priority: Priority,
}

/// A commit cannot copy more pages than there are.
#[derive(Clone, Copy, Default)]
pub(crate) struct CatalogSize {
    pub(crate) file_bytes: u64,
    pub(crate) claims_bytes: u64,
}

impl Cost {
    #[inline(always)]
    pub(crate) fn of_record(bytes: usize, is_open: bool) -> Self {
        let bytes = bytes as u64;
        let bytes =
            if is_open { bytes * CATALOG_BYTES_PER_BYTE } else { bytes + RECORD_OVERHEAD_BYTES };
        Self { bytes, keys: 1, ..Self::default() }
    }

    pub(crate) fn of_rows(rows: u64, bytes: u64) -> Self {
        Self { bytes: bytes * CATALOG_BYTES_PER_BYTE, rows, ..Self::default() }
    }

    /// The most that their checkpoint and the next opening take of the disk.
    #[inline(always)]
    pub(crate) fn disk_bytes(&self, catalog: CatalogSize) -> u64 {
        let key_pages =
            (self.keys * ROW_CHANGE_BYTES).min(WINDOWS_BYTES + 4 * catalog.claims_bytes);
        let row_pages = (self.rows * ROW_CHANGE_BYTES).min(2 * catalog.file_bytes);
        // Each commit also saves redb's map of free pages.
        self.bytes + key_pages + row_pages + COMMITS_BYTES + catalog.file_bytes / 1024
    }

    #[inline(always)]
    fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            bytes: join(self.bytes, other.bytes),
            keys: join(self.keys, other.keys),
            rows: join(self.rows, other.rows),
            replaced_bytes: join(self.replaced_bytes, other.replaced_bytes),
            erasures: join(self.erasures, other.erasures),
        }
    }
}

impl Add for Cost {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_add)
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_sub)
    }
}
