//! An HTTP response as a stored result. docs/format.md spells the encoding out.
//!
//! It is here, and not in `onceward-http`, so that a store can refuse a result that the layer could
//! not replay.

use serde::{Deserialize, Serialize, Serializer};

use crate::codec;

const MAGIC: &[u8] = b"OWH1";

/// Bytes as one run, where serde would write a slice byte by byte.
#[derive(Deserialize)]
pub struct Raw<'a>(pub &'a [u8]);

impl Serialize for Raw<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// Headers or trailers, each as its name and its value.
pub type Fields<'a> = Vec<(&'a str, Raw<'a>)>;

/// What is kept of a response.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum StoredResponse<'a> {
    Whole {
        status: u16,
        #[serde(borrow)]
        headers: Fields<'a>,
        body: Raw<'a>,
        trailers: Fields<'a>,
    },
    /// The rest could not be kept. It stands in so that a retry does not run the handler again.
    StatusOnly { status: u16 },
}

impl<'a> StoredResponse<'a> {
    /// The response in a stored result, if it holds one.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        codec::decode(bytes.strip_prefix(MAGIC)?).ok()
    }

    /// The stored result.
    pub fn encode(&self) -> Vec<u8> {
        let body_bytes = if let Self::Whole { body, .. } = self { body.0.len() } else { 0 };
        let mut bytes = Vec::with_capacity(body_bytes + 256);
        bytes.extend(MAGIC);
        codec::encode_into(self, &mut bytes);
        bytes
    }
}
