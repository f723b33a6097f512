use std::{fmt, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A SHA-256 digest of a request. A key that comes back with another fingerprint is a mismatch.
///
/// Fingerprints made by [`of`](Self::of) and by the [`builder`](Self::builder) never equal each
/// other, and neither changes between releases.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint(StoredFingerprint);

impl Fingerprint {
    /// The fingerprint of one byte string.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(StoredFingerprint::Bytes(Sha256::digest(bytes).into()))
    }

    /// Starts a fingerprint of several parts, or of a streamed body.
    pub fn builder() -> FingerprintBuilder {
        FingerprintBuilder { parts: Sha256::new(), stream: None }
    }
}

impl fmt::Display for Fingerprint {
    /// The scheme and the digest in hex, as an export shows them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}

/// Builds a [`Fingerprint`] from parts that cannot run into each other: `("ab", "c")` and
/// `("a", "bc")` differ.
///
/// For a streamed body, call [`update`](Self::update) or use the builder as an [`io::Write`].
/// Consecutive chunks make one part, however they are cut.
#[derive(Clone)]
#[must_use]
pub struct FingerprintBuilder {
    parts: Sha256,
    stream: Option<Sha256>,
}

impl FingerprintBuilder {
    /// No part is this long, so it marks the digest of a stream.
    const STREAM: u64 = u64::MAX;

    /// Adds one part, behind its length.
    pub fn part(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.end_stream();
        self.parts.update((bytes.as_ref().len() as u64).to_le_bytes());
        self.parts.update(bytes);
        self
    }

    /// Adds the next chunk of a streamed part.
    pub fn update(&mut self, chunk: impl AsRef<[u8]>) {
        if !chunk.as_ref().is_empty() {
            self.stream.get_or_insert_default().update(chunk);
        }
    }

    /// The fingerprint of all parts.
    pub fn finish(mut self) -> Fingerprint {
        self.end_stream();
        Fingerprint(StoredFingerprint::Parts(self.parts.finalize().into()))
    }

    fn end_stream(&mut self) {
        if let Some(stream) = self.stream.take() {
            self.parts.update(Self::STREAM.to_le_bytes());
            self.parts.update(stream.finalize());
        }
    }
}

impl io::Write for FingerprintBuilder {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        self.update(chunk);
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for FingerprintBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FingerprintBuilder").finish_non_exhaustive()
    }
}

/// A fingerprint as a record holds it. The variant's number is the scheme byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StoredFingerprint {
    /// Imported without one. It matches every request.
    Unknown,
    /// SHA-256 of a byte string.
    Bytes(#[serde(with = "crate::codec::array")] [u8; 32]),
    /// SHA-256 of length-prefixed parts.
    Parts(#[serde(with = "crate::codec::array")] [u8; 32]),
    /// It is in the record's ciphertext, and matches no request until that is decrypted.
    Encrypted,
}

impl StoredFingerprint {
    /// Whether a request with `fingerprint` is the one that this was stored for.
    pub fn matches(self, fingerprint: Fingerprint) -> bool {
        self == Self::Unknown || self == fingerprint.0
    }

    /// The fingerprint, unless it is unknown or encrypted.
    pub fn known(self) -> Option<Fingerprint> {
        matches!(self, Self::Bytes(_) | Self::Parts(_)).then_some(Fingerprint(self))
    }

    /// Reads what `Display` writes, in either case.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let Some((scheme, hex)) = text.split_once(':') else {
            return [Self::Unknown, Self::Encrypted].into_iter().find(|it| it.to_string() == text);
        };
        let digits: Vec<u32> = hex.chars().map(|c| c.to_digit(16)).collect::<Option<_>>()?;
        let digits: [u32; 64] = digits.try_into().ok()?;
        let digest = std::array::from_fn(|i| (digits[2 * i] << 4 | digits[2 * i + 1]) as u8);
        match scheme {
            "sha256" => Some(Self::Bytes(digest)),
            "parts" => Some(Self::Parts(digest)),
            _ => None,
        }
    }
}

impl From<Fingerprint> for StoredFingerprint {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.0
    }
}

impl fmt::Display for StoredFingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, digest): (_, &[u8]) = match self {
            Self::Unknown => ("unknown", &[]),
            Self::Encrypted => ("encrypted", &[]),
            Self::Bytes(digest) => ("sha256:", digest),
            Self::Parts(digest) => ("parts:", digest),
        };
        f.write_str(scheme)?;
        digest.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
