//! The idempotency keys that a handler sends to a gateway. docs/format.md spells them out.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Record, StoredFingerprint, codec};

/// What the downstream keys of unfinished work are made from. The order is the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Downstream {
    /// The first attempt's token, so they are new whenever the key is.
    Random,
    /// The request, so they are the same even in a store that has lost the key.
    Derived,
    /// As `Random`, because the key was forgotten so that its work is done again.
    AfterForget,
    /// As `Derived`, without the fingerprint, because another delivery of the same event may have
    /// another one.
    DerivedFromId,
}

/// A hash of what sets derived keys apart, beside the request: a namespace and an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DownstreamScope(#[serde(with = "crate::codec::array")] pub [u8; 16]);

impl DownstreamScope {
    /// `None` if both are empty, so that most claims store none.
    pub fn of(namespace: &str, operation: &str) -> Option<Self> {
        if namespace.is_empty() && operation.is_empty() {
            return None;
        }
        Sha256::digest(codec::encode(&(namespace, operation))).first_chunk().copied().map(Self)
    }
}

impl Record {
    /// A version 8 UUID that is the same for every attempt at this work, and for no other work.
    /// `None` if the work is finished, or if what the key is made from is still encrypted.
    pub fn downstream_key(&self) -> Option<String> {
        self.uuid(&[])
    }

    /// The same for one named step of the work.
    pub fn step_key(&self, step: &str) -> Option<String> {
        // The length at the end keeps one key's step from reading as another key's.
        self.uuid(&[step.as_bytes(), &(step.len() as u64).to_le_bytes()].concat())
    }

    fn uuid(&self, suffix: &[u8]) -> Option<String> {
        let work = self.unfinished()?;
        let source = match work.downstream {
            Downstream::Random | Downstream::AfterForget => {
                Sha256::new_with_prefix(work.origin.0).chain_update(self.id.as_bytes())
            }
            Downstream::Derived | Downstream::DerivedFromId => {
                self.fingerprint.known()?;
                let scope = self.extras.as_ref().and_then(|extras| extras.downstream_scope);
                let fingerprint = match work.downstream {
                    Downstream::Derived => self.fingerprint,
                    _ => StoredFingerprint::Unknown,
                };
                let parts = ("onceward downstream", &self.id, fingerprint, scope);
                Sha256::new_with_prefix(codec::encode(&parts))
            }
        };
        let digest = source.chain_update(suffix).finalize();
        let bits = u128::from_be_bytes(*digest.first_chunk()?) & !(0xf << 76 | 0b11 << 62)
            | 8 << 76
            | 0b10 << 62;
        let hex = format!("{bits:032x}");
        Some([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    }
}
