//! How stored data says that it is encrypted. The cipher is in the crate `onceward`.

use std::borrow::Cow;
use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

/// What opening does about the mark by which a store knows that it encrypts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum EncryptionMark {
    /// It stays as it is.
    #[default]
    Leave,
    /// From now on the store refuses clear text.
    Set,
    /// From now on the store takes clear text again.
    Clear,
}

impl EncryptionMark {
    /// Whether the store is marked afterwards.
    pub fn applied_to(self, was_set: bool) -> bool {
        self == Self::Set || self == Self::Leave && was_set
    }

    /// The error for clear text that a marked store is given.
    pub fn refusal() -> Error {
        let message = "this store encrypts, and takes no clear text. Give its keys to \
                       `Builder::encryption`, or end that with `Builder::stop_encrypting`";
        Error::new(ErrorKind::Encryption, message)
    }
}

/// Names an encryption key, and reveals nothing of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyId(pub [u8; 8]);

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", u64::from_be_bytes(self.0))
    }
}

impl FromStr for KeyId {
    type Err = ParseIntError;

    fn from_str(hex: &str) -> Result<Self, ParseIntError> {
        u64::from_str_radix(hex, 16).map(|number| Self(number.to_be_bytes()))
    }
}

/// The value of a row in a caller's table. A row has no field beside its value, so the stored form
/// of an encrypted one starts with a mark, and a plain one that starts with the mark is escaped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowValue<'a> {
    /// The key that `bytes` are encrypted with, if they are.
    pub encrypted_with: Option<KeyId>,
    /// The caller's bytes, or their ciphertext.
    pub bytes: &'a [u8],
}

const MARK: &[u8] = b"\0onceward value\0";
const ESCAPED: u8 = 0;
const ENCRYPTED: u8 = 1;

impl<'a> RowValue<'a> {
    /// A value that is not encrypted.
    pub fn plain(bytes: &'a [u8]) -> Self {
        Self { encrypted_with: None, bytes }
    }

    /// Reads the stored form.
    pub fn decode(stored: &'a [u8]) -> Self {
        match stored.strip_prefix(MARK) {
            Some([ESCAPED, bytes @ ..]) => Self::plain(bytes),
            Some([ENCRYPTED, rest @ ..]) => match rest.split_first_chunk() {
                Some((&id, bytes)) => Self { encrypted_with: Some(KeyId(id)), bytes },
                None => Self::plain(stored),
            },
            _ => Self::plain(stored),
        }
    }

    /// The stored form.
    pub fn encode(self) -> Cow<'a, [u8]> {
        match self.encrypted_with {
            Some(KeyId(id)) => [MARK, &[ENCRYPTED], &id, self.bytes].concat().into(),
            None if self.bytes.starts_with(MARK) => [MARK, &[ESCAPED], self.bytes].concat().into(),
            None => self.bytes.into(),
        }
    }
}
