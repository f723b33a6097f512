//! The journal's entries since the last checkpoint, in memory.
//!
//! A record is encoded once, into the log. The journal's writer copies it from there to the ring,
//! a duplicate decodes it from there, and a checkpoint copies it from there to the archive.

use std::ops::Range;

use onceward_core::{Record, RecordId, Result, Timestamp, Write, codec};

use crate::format::directory::Kind;
use crate::format::entry::{NewEntry, RowWrite};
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
    /// Where the record or, for a removal, the id lies among all bytes since the opening.
    bytes: Range<usize>,
}

/// A point in the log: how much of each kind had been appended since the opening.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub(super) bytes: usize,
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

    /// `key` is the hash of the entry's key, if it has one, and the write that it replaces.
    pub(super) fn push(
        &mut self,
        entry: &NewEntry<'_>,
        key: Option<(KeyHash, Source)>,
    ) -> ChangeNumber {
        let (number, subject) =
            (ChangeNumber(self.end().changes), entry.encode_into(&mut self.bytes));
        let record = entry.write.and_then(Write::record);
        self.changes.extend(key.map(|(hash, replaces)| Change {
            hash,
            replaces,
            kind: Kind::of(record),
            expires_at: record.map_or(Timestamp::NEVER, Record::expires_at),
            usage_bytes: record.map_or(0, |record| record.usage().bytes as u32),
            bytes: self.start.bytes + subject.start..self.start.bytes + subject.end,
        }));
        self.rows.extend_from_slice(entry.rows);
        self.entries += 1;
        number
    }

    pub(super) fn bytes_after(&self, mark: Mark) -> &[u8] {
        &self.bytes[mark.bytes - self.start.bytes..]
    }

    /// Takes out everything before `mark`, and goes on in the memory of `spare`.
    pub(super) fn take_before(&mut self, mark: Mark, mut spare: Self) -> Self {
        (spare.start, spare.entries) = (mark, self.entries);
        spare.bytes.extend_from_slice(self.bytes_after(mark));
        spare.changes.extend(self.changes.drain(mark.changes - self.start.changes..));
        spare.rows.extend(self.rows.drain(mark.rows - self.start.rows..));
        std::mem::replace(self, spare)
    }

    /// Empties it, and keeps its memory.
    pub(super) fn cleared(mut self) -> Self {
        self.bytes.clear();
        self.changes.clear();
        self.rows.clear();
        self
    }

    pub(super) fn first_expiry(&self) -> Option<Timestamp> {
        self.changes
            .iter()
            .filter(|change| change.kind != Kind::Open)
            .map(|change| change.expires_at)
            .min()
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
