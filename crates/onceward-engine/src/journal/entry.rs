//! One atomic write, as the journal stores it.

use onceward_core::{Blob, Record, RecordId, Timestamp, codec};
use serde::{Deserialize, Serialize};

/// A journal entry. It holds whole records, so replay needs no earlier state.
#[derive(Debug, Deserialize)]
pub(crate) struct Entry {
    pub(crate) at: Timestamp,
    pub(crate) subject: Option<Subject>,
    pub(crate) rows: Vec<RowWrite>,
}

#[derive(Debug, Deserialize)]
pub(crate) enum Subject {
    Put(Record),
    Remove(RecordId),
}

/// A write to a caller's table.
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

impl Entry {
    pub(crate) fn id(&self) -> Option<&RecordId> {
        self.subject.as_ref().map(|subject| match subject {
            Subject::Put(record) => &record.id,
            Subject::Remove(id) => id,
        })
    }

    pub(crate) fn record(&self) -> Option<&Record> {
        match &self.subject {
            Some(Subject::Put(record)) => Some(record),
            _ => None,
        }
    }
}

/// The variants of [`Subject`], in its order.
#[derive(Clone, Copy, Serialize)]
pub(crate) enum SubjectKind {
    Put,
    Remove,
}

/// An [`Entry`] on its way in, whose subject is encoded already.
pub(crate) struct NewEntry<'a> {
    pub(crate) at: Timestamp,
    pub(crate) kind: Option<SubjectKind>,
    pub(crate) subject: &'a [u8],
    pub(crate) rows: &'a [RowWrite],
}

impl NewEntry<'_> {
    /// Above its encoded length.
    pub(crate) fn bytes_bound(&self) -> u64 {
        (32 + self.subject.len() + self.rows.iter().map(RowWrite::bytes_bound).sum::<usize>())
            as u64
    }

    pub(super) fn encode_into(&self, out: &mut Vec<u8>) {
        codec::encode_into(&(self.at, self.kind), out);
        out.extend_from_slice(self.subject);
        codec::encode_into(&self.rows, out);
    }
}
