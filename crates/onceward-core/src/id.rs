use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Blob, Error, ErrorKind, Result};

const LENGTH_BYTES: usize = 2;

/// A tenant's name behind its length: the prefix of its record ids and of no other tenant's.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "RecordId")]
pub struct TenantName(Blob);

impl From<RecordId> for TenantName {
    fn from(id: RecordId) -> Self {
        Self(id.tenant_prefix().into())
    }
}

impl TenantName {
    /// Fails for a name whose length the prefix cannot hold.
    pub fn new(name: &str) -> Result<Self> {
        let length = u16::try_from(name.len())
            .map_err(|_| Error::new(ErrorKind::TooLarge, "the tenant name is over 65,535 bytes"))?;
        Ok(Self(Blob::concat(&[&length.to_be_bytes(), name.as_bytes()])))
    }

    /// The name in a prefix.
    pub fn name_in(prefix: &[u8]) -> &str {
        std::str::from_utf8(prefix.get(LENGTH_BYTES..).unwrap_or_default()).unwrap_or_default()
    }

    /// The length and the name.
    pub fn prefix(&self) -> &[u8] {
        &self.0
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        Self::name_in(&self.0)
    }

    /// The id of this tenant's `key`.
    #[inline]
    pub fn id(&self, key: &[u8]) -> RecordId {
        RecordId(Blob::concat(&[&self.0, key]))
    }
}

impl fmt::Debug for TenantName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// A tenant's prefix followed by a key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Blob")]
pub struct RecordId(Blob);

impl RecordId {
    /// The whole id.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// What [`TenantName::prefix`] gives for its tenant.
    #[inline]
    pub fn tenant_prefix(&self) -> &[u8] {
        Self::tenant_prefix_in(&self.0)
    }

    /// The same, for the bytes of a valid id.
    #[inline]
    pub fn tenant_prefix_in(id: &[u8]) -> &[u8] {
        &id[..LENGTH_BYTES + usize::from(u16::from_be_bytes([id[0], id[1]]))]
    }

    /// The tenant's name.
    pub fn tenant(&self) -> &str {
        TenantName::name_in(self.tenant_prefix())
    }

    /// The key.
    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.0[self.tenant_prefix().len()..]
    }
}

impl TryFrom<Blob> for RecordId {
    type Error = Error;

    fn try_from(bytes: Blob) -> Result<Self> {
        let tenant = bytes
            .split_first_chunk()
            .and_then(|(length, rest)| rest.get(..usize::from(u16::from_be_bytes(*length))));
        match tenant.map(std::str::from_utf8) {
            Some(Ok(_)) => Ok(Self(bytes)),
            _ => Err(Error::new(ErrorKind::Damaged, "a record id has no valid tenant name")),
        }
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key \"{}\" of tenant {:?}", self.key().escape_ascii(), self.tenant())
    }
}
