//! The journal's entries since the last checkpoint, in memory.
//!
//! A record is encoded once, and copied into the open group and into the log. A duplicate decodes it
//! from the log, and a checkpoint copies it from there to the archive.

use std::ops::Range;

use onceward_core::{Blob, RecordId, Result, Timestamp, Write, codec};

use super::cost::Demand;
use crate::format::directory::Kind;
use crate::format::entry::RowWrite;
use crate::format::frame::Location;
use crate::format::hash::KeyHash;

/// Counts the writes to keys since the store was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ChangeNumber(usize);

/// Where a key's newest write is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Nowhere,
    Journal(ChangeNumber),
    Archive(Location),
}

/// What a checkpoint must know about a write to a key, so that it need not decode the record.
pub(crate) struct Change {
    pub(crate) hash: KeyHash,
    /// The write that this one replaced.
    pub(crate) replaces: Source,
    pub(crate) kind: Kind,
    pub(crate) expires_at: Timestamp,
    pub(crate) usage_bytes: u32,
    /// Whether the bytes of what it replaced must leave the disk.
    pub(crate) erases: bool,
    /// Whether what it replaced may hold a request or steps, which a later erasure must reach.
    pub(crate) replaces_unfinished: bool,
    /// Whether it has expired, and was freed without a checkpoint.
    pub(crate) is_swept: bool,
    /// Where the record or, for a removal, the id lies: in its entry, or once it is in a log, among
    /// all bytes since the opening.
    pub(crate) bytes: Range<usize>,
}

impl Change {
    /// When the record expires, unless it is an open claim, which ends in another way.
    pub(super) fn ends_at(&self) -> Option<Timestamp> {
        (self.kind != Kind::Open && !self.is_swept).then_some(self.expires_at)
    }
}

/// An entry on its way into the log.
pub(crate) struct EncodedEntry<'a> {
    pub(crate) bytes: &'a [u8],
    /// What it does to a key, if anything.
    pub(crate) change: Option<&'a Change>,
    pub(crate) rows: &'a [RowWrite],
    pub(crate) demand: &'a Demand,
}

/// A record that has expired before its checkpoint.
pub(crate) struct Expired {
    pub(crate) id: Blob,
    pub(crate) number: ChangeNumber,
    pub(crate) hash: KeyHash,
    pub(crate) kind: Kind,
    pub(crate) usage_bytes: u32,
}

/// A point in the log: how much of each kind had been appended since the opening.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    bytes: usize,
    pub(super) entries: u64,
    changes: usize,
    rows: usize,
}

#[derive(Default)]
pub(crate) struct Log {
    start: Mark,
    entries: u64,
    bytes: Vec<u8>,
    changes: Vec<Change>,
    rows: Vec<RowWrite>,
}

impl Log {
    pub(super) fn end(&self) -> Mark {
        Mark {
            bytes: self.start.bytes + self.bytes.len(),
            entries: self.entries,
            changes: self.start.changes + self.changes.len(),
            rows: self.start.rows + self.rows.len(),
        }
    }

    /// Returns the number that the entry's change has, if it has one.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: &EncodedEntry<'_>) -> ChangeNumber {
        let Mark { bytes: offset, changes: number, .. } = self.end();
        if let Some(change) = entry.change {
            self.bytes.extend_from_slice(&entry.bytes[change.bytes.clone()]);
            self.changes.push(Change { bytes: offset..offset + change.bytes.len(), ..*change });
        }
        if !entry.rows.is_empty() {
            self.rows.extend_from_slice(entry.rows);
        }
        self.entries += 1;
        ChangeNumber(number)
    }

    /// Gives a number to a write that the catalog holds already. The log must be empty.
    pub(super) fn skip_number(&mut self) -> Option<ChangeNumber> {
        self.start.changes += usize::from(self.changes.is_empty());
        self.changes.is_empty().then(|| ChangeNumber(self.start.changes - 1))
    }

    /// The records before `mark` that have expired since the last call.
    pub(super) fn sweep(&mut self, mark: Mark, now: Timestamp) -> Result<Vec<Expired>> {
        let mut expired = Vec::new();
        for index in 0..mark.changes.saturating_sub(self.start.changes) {
            if self.changes[index].ends_at().is_some_and(|end| end <= now) {
                self.changes[index].is_swept = true;
                expired.push(self.expired(index)?);
            }
        }
        Ok(expired)
    }

    pub(crate) fn expired(&self, index: usize) -> Result<Expired> {
        let change @ &Change { hash, kind, usage_bytes, .. } = &self.changes[index];
        let id = codec::leading_bytes(self.encoded(change))?.into();
        Ok(Expired { id, number: self.number_of(index), hash, kind, usage_bytes })
    }

    pub(super) fn record_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(super) fn shrink(&mut self) {
        self.bytes.shrink_to(2 * self.bytes.len());
        self.changes.shrink_to(2 * self.changes.len());
        self.rows.shrink_to(2 * self.rows.len());
    }

    /// Takes out everything before `mark`, and goes on in the memory of `spare`.
    pub(super) fn take_before(&mut self, mark: Mark, mut spare: Self) -> Self {
        (spare.start, spare.entries) = (mark, self.entries);
        spare.bytes.extend_from_slice(&self.bytes[mark.bytes - self.start.bytes..]);
        spare.changes.extend(self.changes.drain(mark.changes - self.start.changes..));
        spare.rows.extend(self.rows.drain(mark.rows - self.start.rows..));
        std::mem::replace(self, spare)
    }

    /// The changes from before this log that its changes before `mark` replace.
    pub(super) fn earlier_changes_replaced_before(&self, mark: Mark) -> Vec<ChangeNumber> {
        let changes = &self.changes[..mark.changes.saturating_sub(self.start.changes)];
        let replaced = |change: &Change| match change.replaces {
            Source::Journal(number) if number.0 < self.start.changes => Some(number),
            _ => None,
        };
        changes.iter().filter_map(replaced).collect()
    }

    /// Empties it, and keeps its memory.
    pub(super) fn cleared(mut self) -> Self {
        self.bytes.clear();
        self.changes.clear();
        self.rows.clear();
        self
    }

    pub(super) fn first_expiry(&self) -> Option<Timestamp> {
        self.changes.iter().filter_map(Change::ends_at).min()
    }

    pub(crate) fn changes(&self) -> &[Change] {
        &self.changes
    }

    pub(crate) fn rows(&self) -> &[RowWrite] {
        &self.rows
    }

    /// The place of a change in [`changes`](Self::changes), unless it is older than this log.
    pub(crate) fn index_of(&self, number: ChangeNumber) -> Option<usize> {
        number.0.checked_sub(self.start.changes)
    }

    pub(crate) fn number_of(&self, index: usize) -> ChangeNumber {
        ChangeNumber(self.start.changes + index)
    }

    /// The change's record or, for a removal, its id. A record's encoding starts with its id.
    pub(crate) fn encoded(&self, change: &Change) -> &[u8] {
        &self.bytes[change.bytes.start - self.start.bytes..change.bytes.end - self.start.bytes]
    }

    /// Decodes a change, if it is in this log.
    pub(super) fn read(&self, number: ChangeNumber) -> Option<Result<Write>> {
        let change = self.changes.get(self.index_of(number)?)?;
        Some(match change.kind {
            Kind::Removed => codec::decode::<RecordId>(self.encoded(change)).map(Write::Remove),
            _ => codec::decode(self.encoded(change)).map(Write::Restore),
        })
    }
}
