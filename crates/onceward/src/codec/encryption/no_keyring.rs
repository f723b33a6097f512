//! Without the feature `encryption` no keyring exists, but stored ciphertext must still be refused.

use onceward_core::{Blob, KeyId};

use super::Nonce;

#[derive(Clone, Debug)]
pub(crate) enum Keyring {}

impl Keyring {
    pub(super) fn current(&self) -> KeyId {
        match *self {}
    }

    pub(super) fn ids(&self) -> Vec<KeyId> {
        match *self {}
    }

    pub(super) fn encrypt(&self, _context: &[u8], _plain: &[u8], _nonce: Nonce) -> Blob {
        match *self {}
    }

    pub(super) fn decrypt(&self, _id: KeyId, _context: &[u8], _sealed: &[u8]) -> Option<Blob> {
        match *self {}
    }
}
