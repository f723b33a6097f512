//! Keys on the server: `prefix:tenant:key`, percent-encoded.
//!
//! The encoding leaves no colon to confuse tenants, no pattern character for `SCAN`, and no brace
//! that would pin a tenant to one slot of a cluster.

use onceward_core::{Error, ErrorKind, RecordId, Result, TenantName};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

use crate::connection::Slot;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(crate) struct Prefix(String);

impl Prefix {
    pub(crate) fn new(prefix: String) -> Result<Self> {
        if (1..=64).contains(&prefix.len()) && encode(prefix.as_bytes()).to_string() == prefix {
            return Ok(Self(prefix));
        }
        let message = format!(
            "the prefix {prefix:?} must be 1 to 64 letters, digits, dots, dashes and underscores"
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    pub(crate) fn name(&self, id: &RecordId) -> String {
        let mut name = String::with_capacity(self.0.len() + id.as_bytes().len());
        name.push_str(&self.0);
        for part in [id.tenant().as_bytes(), id.key()] {
            name.push(':');
            name.extend(encode(part));
        }
        name
    }

    /// As a cluster computes it for a name without braces.
    pub(crate) fn slot(&self, id: &RecordId) -> Slot {
        Slot(crc16::State::<crc16::XMODEM>::calculate(self.name(id).as_bytes()) % 16_384)
    }

    /// A name that a record could have.
    pub(crate) fn example(&self) -> String {
        format!("{}:tenant:key", self.0)
    }

    pub(crate) fn pattern(&self, tenant: Option<&TenantName>) -> String {
        match tenant {
            Some(tenant) => format!("{}:{}:*", self.0, encode(tenant.as_str().as_bytes())),
            None => format!("{}:*:*", self.0),
        }
    }

    pub(crate) fn id(&self, name: &[u8]) -> Result<RecordId> {
        let id = || {
            let mut parts = name.splitn(3, |&byte| byte == b':').skip(1).map(percent_decode);
            let tenant = TenantName::new(&parts.next()?.decode_utf8().ok()?).ok()?;
            Some(tenant.id(&parts.next()?.collect::<Vec<_>>()))
        };
        id().ok_or_else(|| {
            let message = format!("the key \"{}\" is not onceward's", name.escape_ascii());
            Error::new(ErrorKind::Damaged, message)
        })
    }
}

fn encode(bytes: &[u8]) -> percent_encoding::PercentEncode<'_> {
    percent_encode(bytes, ESCAPED)
}
