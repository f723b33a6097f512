//! A journal entry: one atomic write.

use onceward_core::{Blob, Record, RecordId, Result, Timestamp, Write, codec};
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
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode_into(&mut bytes);
        bytes
    }

    /// Appends the entry, and returns where in `out` its record or, for a removal, its id lies.
    #[inline(always)]
    pub(crate) fn encode_into(&self, out: &mut Vec<u8>) -> std::ops::Range<usize> {
        match (self.at.as_micros(), self.write) {
            // The usual head, as bincode writes it: a number of eight bytes, and `Some(Put)`.
            (at @ 0x1_0000_0000.., Some(Write::Put(_) | Write::Restore(_))) => {
                let [a, b, c, d, e, f, g, h] = at.to_le_bytes();
                out.extend_from_slice(&[253, a, b, c, d, e, f, g, h, 1, 0]);
            }
            (at, write) => {
                codec::encode_into(&(at, write.map(|it| u32::from(it.record().is_none()))), out)
            }
        }
        let start = out.len();
        match self.write {
            Some(Write::Put(record) | Write::Restore(record)) => record.encode_into(out),
            Some(Write::Remove(id)) => codec::encode_into(id, out),
            None => {}
        }
        let subject = start..out.len();
        if self.rows.is_empty() {
            out.push(0)
        } else {
            codec::encode_into(&self.rows, out)
        }
        subject
    }
}

/// Decodes a group's payload.
pub(crate) fn decode_all(mut payload: &[u8]) -> Result<Vec<Entry>> {
    std::iter::from_fn(|| (!payload.is_empty()).then(|| codec::decode_next(&mut payload))).collect()
}
