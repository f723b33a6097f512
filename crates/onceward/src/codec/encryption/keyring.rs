use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use aes::Aes256;
use aes_gcm_siv::{AeadInOut, AesGcmSiv, KeyInit};
use onceward_core::{Blob, Error, ErrorKind, KeyId, Result};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::{NONCE_BYTES, Nonce, TAG_BYTES};

const FILE_BYTES_MAX: usize = 64 << 10;

/// The keys that a store [encrypts](crate::Builder::encryption) with. Each is 32 random bytes.
///
/// A keyring wipes its keys when its last clone is dropped, and `Debug` shows only their ids. It
/// cannot wipe the copies that you keep.
#[derive(Clone)]
pub struct Keyring {
    /// The first is the current one.
    keys: Vec<Arc<Key>>,
}

struct Key {
    id: KeyId,
    cipher: AesGcmSiv<Aes256>,
}

impl Key {
    fn new(key: &[u8; 32]) -> Arc<Self> {
        let digest = Sha256::new_with_prefix("onceward key id").chain_update(key).finalize();
        let id = KeyId(std::array::from_fn(|index| digest[index]));
        Arc::new(Self { id, cipher: AesGcmSiv::new(key.into()) })
    }
}

impl Keyring {
    /// A keyring that encrypts with `current`.
    pub fn new(current: [u8; 32]) -> Self {
        Self { keys: vec![Key::new(&Zeroizing::new(current))] }
    }

    /// Adds a key that only decrypts. Call it once for each.
    #[must_use]
    pub fn retired(mut self, earlier: [u8; 32]) -> Self {
        self.keys.push(Key::new(&Zeroizing::new(earlier)));
        self
    }

    /// Reads the file that the tool takes as `--key-file`. Each line is a key of 64 hex digits, as
    /// `openssl rand -hex 32` prints one. The first is current, and the others are retired. Blank
    /// lines and those that start with `#` are skipped.
    ///
    /// # Errors
    /// [`Io`](ErrorKind::Io), or [`InvalidInput`](ErrorKind::InvalidInput) with the number of a
    /// line that is not a key. No message quotes the file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let refuse = |kind, why: &dyn fmt::Display| {
            Error::new(kind, format!("cannot read keys from {path:?}: {why}"))
        };
        // It never grows, so it leaves no copy behind.
        let mut text = Zeroizing::new(String::with_capacity(2 * FILE_BYTES_MAX));
        File::open(path)
            .and_then(|file| file.take(FILE_BYTES_MAX as u64 + 1).read_to_string(&mut text))
            .map_err(|error| match error.kind() {
                std::io::ErrorKind::InvalidData => {
                    refuse(ErrorKind::InvalidInput, &"it is not UTF-8 text; write keys in hex")
                }
                _ => refuse(ErrorKind::Io, &error),
            })?;
        if text.len() > FILE_BYTES_MAX {
            return Err(refuse(ErrorKind::InvalidInput, &"it is over 64 KiB"));
        }
        let mut keys = Vec::new();
        for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..) {
            if !line.is_empty() && !line.starts_with('#') {
                let mut key = Zeroizing::new([0; 32]);
                hex::decode_to_slice(line, &mut *key).map_err(|_| {
                    refuse(ErrorKind::InvalidInput, &format!("line {number} is not 64 hex digits"))
                })?;
                keys.push(Key::new(&key));
            }
        }
        match keys.is_empty() {
            true => Err(refuse(ErrorKind::InvalidInput, &"it holds no key")),
            false => Ok(Self { keys }),
        }
    }

    pub(super) fn current(&self) -> KeyId {
        self.keys[0].id
    }

    pub(super) fn ids(&self) -> Vec<KeyId> {
        self.keys.iter().map(|key| key.id).collect()
    }

    /// The nonce, the ciphertext and the tag.
    pub(super) fn encrypt(&self, context: &[u8], plain: &[u8], nonce: Nonce) -> Blob {
        let mut sealed = Blob::concat(&[&nonce, plain, &[0; TAG_BYTES]]);
        let (body, tag) = sealed.make_mut()[NONCE_BYTES..].split_at_mut(plain.len());
        let made = self.keys[0].cipher.encrypt_inout_detached(&nonce.into(), context, body.into());
        tag.copy_from_slice(&made.expect("the cipher takes up to 64 GiB"));
        sealed
    }

    /// `None` unless `sealed` was encrypted with that key, for that context.
    pub(super) fn decrypt(&self, id: KeyId, context: &[u8], sealed: &[u8]) -> Option<Blob> {
        let cipher = &self.keys.iter().find(|key| key.id == id)?.cipher;
        let (nonce, rest) = sealed.split_first_chunk::<NONCE_BYTES>()?;
        let (body, tag) = rest.split_last_chunk::<TAG_BYTES>()?;
        let mut plain = Blob::from(body);
        let buffer = plain.make_mut().into();
        cipher.decrypt_inout_detached(nonce.into(), context, buffer, tag.into()).ok()?;
        Some(plain)
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids: Vec<_> = self.ids().iter().map(KeyId::to_string).collect();
        f.debug_struct("Keyring").field("current", &ids[0]).field("retired", &&ids[1..]).finish()
    }
}
