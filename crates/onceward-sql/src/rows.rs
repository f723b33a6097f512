//! The ids and records in the table's rows.

use onceward_core::{Blob, Record, RecordId, TenantName};
use onceward_remote::{Tried, read_record};

use crate::driver::{Row, Value};

pub(crate) fn id_in(row: &Row, index: usize) -> Tried<RecordId> {
    Ok(Blob::from(row.bytes(index)?).try_into()?)
}

/// For a row that starts with the time, `written_at` and the record.
pub(crate) fn record_in(row: &Row, id: &RecordId) -> Tried<Option<Record>> {
    let Some(body) = row.optional_bytes(2)? else { return Ok(None) };
    Ok(Some(read_record(id, row.time(1)?, body)?))
}

/// The ids that a page lies strictly between.
pub(crate) fn bounds(tenant: Option<&TenantName>, after: Option<&[u8]>) -> [Value; 2] {
    let prefix = tenant.map_or(&[][..], TenantName::prefix);
    let mut end = prefix.to_vec();
    match end.last_mut() {
        // UTF-8 has no byte 0xff, and no tenant's length starts with one.
        Some(last) => *last += 1,
        None => end.push(0xff),
    }
    [after.map_or(prefix, |id| prefix.max(id)).to_vec(), end].map(Value::Bytes)
}
