use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Shared, immutable bytes. `Debug` shows only their length, because they may be a result.
#[derive(Clone, Eq, PartialOrd, Ord)]
pub struct Blob(Arc<[u8]>);

impl PartialEq for Blob {
    /// A claim's writes share one id, which this then need not fetch from memory.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Hash for Blob {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl From<&[u8]> for Blob {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl Blob {
    /// The parts end to end, in one allocation.
    #[inline]
    pub fn concat(parts: &[&[u8]]) -> Self {
        let length = parts.iter().map(|part| part.len()).sum();
        let fill = |mut rest: &mut [u8]| {
            for part in parts {
                let (head, tail) = rest.split_at_mut(part.len());
                head.copy_from_slice(part);
                rest = tail;
            }
        };
        // Most ids are short, and for those the stack is quicker than to fill an `Arc` in place.
        if let Some(short) = [0; 96].get_mut(..length) {
            fill(short);
            return Self(Arc::from(&*short));
        }
        let mut bytes: Arc<[u8]> = std::iter::repeat_n(0, length).collect();
        fill(Arc::make_mut(&mut bytes));
        Self(bytes)
    }

    /// The bytes, to change in place. They are copied first if they are shared.
    pub fn make_mut(&mut self) -> &mut [u8] {
        Arc::make_mut(&mut self.0)
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for Blob {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Blob {
    /// Borrows first, so that a damaged length fails instead of allocating.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::from)
    }
}
