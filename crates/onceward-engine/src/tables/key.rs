//! A row's stored key: the tenant's prefix, the table's name behind its length, the caller's key.

use std::ops::Bound;

use onceward_core::{Error, ErrorKind, KeyBounds, Result, TenantName, Usage};

/// A row as the catalog holds it.
pub struct TableRow {
    pub(crate) stored_key: Vec<u8>,
    /// The value, as it is stored.
    pub value: Vec<u8>,
}

impl TableRow {
    /// The tenant, the table and the caller's key.
    pub fn place(&self) -> (&str, &str, &[u8]) {
        let prefix = tenant_prefix(&self.stored_key);
        let rest = self.stored_key[prefix.len()..].split_first();
        let parts = rest.and_then(|(&length, rest)| rest.split_at_checked(length.into()));
        let (table, key) = parts.unwrap_or_default();
        (TenantName::name_in(prefix), str::from_utf8(table).unwrap_or_default(), key)
    }
}

pub(super) fn table_prefix(tenant: &TenantName, table: &str) -> Result<Vec<u8>> {
    match u8::try_from(table.len()) {
        Ok(0) => Err(Error::new(ErrorKind::InvalidInput, "the table name is empty")),
        Ok(length) => Ok([tenant.prefix(), &[length], table.as_bytes()].concat()),
        Err(_) => Err(Error::new(ErrorKind::TooLarge, "the table name is over 255 bytes")),
    }
}

pub(crate) fn tenant_prefix(key: &[u8]) -> &[u8] {
    let length = key.first_chunk().map_or(0, |length| 2 + usize::from(u16::from_be_bytes(*length)));
    key.get(..length).unwrap_or_default()
}

/// What a row with a value of this length counts against its tenant.
pub(crate) fn usage(key: &[u8], value_length: Option<usize>) -> Usage {
    let bytes = value_length.map_or(0, |length| key.len() - tenant_prefix(key).len() + length);
    Usage { bytes: bytes as u64, ..Usage::default() }
}

/// The stored keys from a first one up to, but without, a last one.
pub(super) fn span(prefix: &[u8], (start, end): KeyBounds) -> (Vec<u8>, Vec<u8>) {
    let at = |key: Vec<u8>| [prefix, &key].concat();
    let after = |key: Vec<u8>| [prefix, &key, &[0]].concat();
    let start = match start {
        Bound::Included(key) => at(key),
        Bound::Excluded(key) => after(key),
        Bound::Unbounded => prefix.to_vec(),
    };
    let end = match end {
        Bound::Included(key) => after(key),
        Bound::Excluded(key) => at(key),
        // A prefix ends in UTF-8, which has no byte 0xff.
        Bound::Unbounded => {
            prefix.iter().zip(1..).map(|(byte, n)| byte + u8::from(n == prefix.len())).collect()
        }
    };
    (start, end)
}
