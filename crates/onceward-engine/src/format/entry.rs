//! A journal entry: one atomic write.

use onceward_core::{Blob, Extras, Record, RecordId, Result, Timestamp, Write, codec};
use serde::{Deserialize, Serialize};

/// It holds a whole record, so replaying it needs no earlier state.
#[derive(Debug, Deserialize)]
pub(crate) struct Entry {
    pub(crate) at: Timestamp,
    pub(crate) subject: Option<Subject>,
    pub(crate) rows: Vec<RowWrite>,
}

/// What an entry does to a key.
#[derive(Debug, Deserialize)]
pub(crate) enum Subject {
    Put(Record),
    Remove(RecordId),
}

impl From<Subject> for Write {
    fn from(subject: Subject) -> Self {
        match subject {
            Subject::Put(record) => Self::Restore(record),
            Subject::Remove(id) => Self::Remove(id),
        }
    }
}

/// A write to a caller's table. `None` removes the row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RowWrite {
    pub(crate) key: Blob,
    pub(crate) value: Option<Blob>,
}

impl RowWrite {
    /// Above its encoded length.
    pub(crate) fn bytes_bound(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, |value| value.len()) + 16
    }
}

/// An [`Entry`] that is being written, and borrows its parts.
#[derive(Clone, Copy)]
pub(crate) struct NewEntry<'a> {
    pub(crate) at: Timestamp,
    pub(crate) write: Option<&'a Write>,
    pub(crate) rows: &'a [RowWrite],
}

impl NewEntry<'_> {
    /// Above the bytes of an entry other than its id, its payload and its rows.
    const FIXED_BYTES_MAX: usize = 192;

    /// Above its encoded length.
    pub(crate) fn bytes_bound(&self) -> u64 {
        let id = self.write.map_or(0, |write| write.id().as_bytes().len());
        let payload = self.write.and_then(Write::record).map_or(0, |record| {
            record.usage().bytes as usize + record.extras.as_ref().map_or(0, |_| Extras::BYTES_MAX)
        });
        let rows: usize = self.rows.iter().map(RowWrite::bytes_bound).sum();
        (Self::FIXED_BYTES_MAX + id + payload + rows) as u64
    }

    /// Appends the entry, and returns where in `out` its record or, for a removal, its id lies.
    pub(crate) fn encode_into(&self, out: &mut Vec<u8>) -> std::ops::Range<usize> {
        let variant = self.write.map(|write| u32::from(write.record().is_none()));
        codec::encode_into(&(self.at, variant), out);
        let start = out.len();
        match self.write {
            Some(Write::Put(record) | Write::Restore(record)) => codec::encode_into(record, out),
            Some(Write::Remove(id)) => codec::encode_into(id, out),
            None => {}
        }
        let subject = start..out.len();
        codec::encode_into(&self.rows, out);
        subject
    }
}

/// Decodes a group's payload.
pub(crate) fn decode_all(mut payload: &[u8]) -> Result<Vec<Entry>> {
    std::iter::from_fn(|| (!payload.is_empty()).then(|| codec::decode_next(&mut payload))).collect()
}
