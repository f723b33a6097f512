//! One atomic write, as the journal stores it and as a checkpoint sees it.

use onceward_core::{Blob, Record, RecordId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::archive::BlockKey;
use crate::shard::KeyHash;

/// A journal entry. It holds whole records, so replay needs no earlier state.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) at: Timestamp,
    pub(crate) subject: Option<Subject>,
    pub(crate) rows: Vec<RowWrite>,
}

#[derive(Debug, Serialize, Deserialize)]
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

    /// Above its encoded length.
    pub(crate) fn bytes_bound(&self) -> u64 {
        let id = self.id().map_or(0, |id| id.as_bytes().len());
        let rows: usize = self.rows.iter().map(RowWrite::bytes_bound).sum();
        (256 + id + rows) as u64 + self.record().map_or(0, |record| record.usage().bytes)
    }
}

/// An entry from its append until its checkpoint.
#[derive(Debug)]
pub(crate) struct Change {
    pub(crate) entry: Entry,
    pub(crate) hash: KeyHash,
    /// The block that holds the record it superseded, which its checkpoint must delete.
    pub(crate) replaces: Option<BlockKey>,
}
