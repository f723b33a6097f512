//! Which encryption keys a store's records and rows still need.

use std::collections::BTreeMap;

use onceward_core::{KeyId, Result, RowValue, Timestamp};
use serde::{Deserialize, Serialize};

use crate::state::store::StoreState;

/// What is encrypted with one key.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct NeededKey {
    pub id: KeyId,
    pub records: u64,
    pub rows: u64,
    /// When the last of them expires. It is `NEVER` for a row, or for a key that must be settled first.
    pub until: Timestamp,
    /// Whether the process that has counted them has this key.
    pub is_in_keyring: bool,
}

/// Reads up to so many pages of records, and as many of rows. It also says whether those were all.
pub(super) fn count(
    store: &std::sync::Arc<StoreState>,
    pages_max: usize,
) -> Result<(Vec<NeededKey>, bool)> {
    let mut keys = BTreeMap::new();
    let mut add = |id: KeyId, (records, rows), until| {
        let is_in_keyring = store.encryption.has_key(id);
        let new = NeededKey { id, records: 0, rows: 0, until, is_in_keyring };
        let key = keys.entry(id).or_insert(new);
        (key.records, key.rows, key.until) =
            (key.records + records, key.rows + rows, key.until.max(until));
    };
    let mut position = Some(None);
    for _ in 0..pages_max {
        let Some(after) = position.take() else { break };
        let page = store.page(None, None, after).blocking()?;
        for record in &page.records {
            let until = record.expires_at().map_or(Timestamp::NEVER, Timestamp::from);
            record.inner.encrypted_with().into_iter().for_each(|id| add(id, (1, 0), until));
        }
        position = page.next.map(Some);
    }
    let mut rows = store.engine().map_or(Ok(Vec::new()), |engine| engine.rows(None))?;
    for _ in 0..pages_max {
        let Some(last) = rows.last() else { break };
        let ids = rows.iter().filter_map(|row| RowValue::decode(&row.value).encrypted_with);
        ids.for_each(|id| add(id, (0, 1), Timestamp::NEVER));
        rows = store.engine()?.rows(Some(last))?;
    }
    Ok((keys.into_values().collect(), position.is_none() && rows.is_empty()))
}
