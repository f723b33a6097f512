//! An HTTP response as a stored result. docs/format.md spells the encoding out.
//!
//! It is here, and not in `onceward-http`, so that a store can refuse a result that the layer could
//! not replay.

use serde::{Deserialize, Serialize, Serializer};

use crate::codec;

const MAGIC: &[u8] = b"OWH1";
/// It starts a stored request that the HTTP layer has kept for its own reconciler.
pub const KEPT_REQUEST_MAGIC: &[u8] = b"\0onceward request\0";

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

    /// Whether a gRPC client could read it as the answer to a unary call. That is a message with a
    /// status after it, or an error's status alone.
    pub fn is_grpc(&self) -> bool {
        let Self::Whole { status: 200, headers, body: Raw(body), trailers } = self else {
            return false;
        };
        let is_ok = |fields: &Fields<'_>| {
            fields.iter().find(|(name, _)| *name == "grpc-status").map(|(_, Raw(it))| it == b"0")
        };
        is_ok(headers).or(is_ok(trailers)).is_some_and(|is_ok| is_ok != body.is_empty())
            && (body.is_empty() || is_ok(headers).is_none())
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
