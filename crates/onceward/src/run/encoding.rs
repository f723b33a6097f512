//! Typed requests as fingerprints, and typed results as JSON.

use onceward_core::json::{self, NullMembers};
use onceward_core::{Error, ErrorKind, Fingerprint, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::claim::request::ClaimOp;
use crate::run::exact;

/// Stored in place of a value that is too large, or would not replay equal. It is not JSON, so no type decodes it.
pub(super) const NOT_REPLAYABLE: &[u8] = b"onceward: the value could not be stored as JSON";

/// A request in the forms that are fingerprinted. Both are frozen: stored keys depend on them.
pub(super) struct EncodedRequest {
    pub(super) json: Vec<u8>,
    canonical_json: Vec<u8>,
    /// Only for a request whose JSON is ambiguous, so that all others keep their fingerprints.
    exact: Option<Vec<u8>>,
    /// It is stored beside the fingerprint, and is no part of it.
    type_name: Option<String>,
}

impl EncodedRequest {
    pub(super) fn new(request: &(impl Serialize + ?Sized)) -> Result<Self> {
        let too_deep = || {
            let message = format!("the request nests over {} levels", json::DEPTH_MAX);
            Error::new(ErrorKind::Encoding, message)
        };
        let json = to_json("request", request)?;
        let canonical_json = json::canonical(&json, NullMembers::Omit);
        let canonical_json = canonical_json.ok_or_else(too_deep)?;
        let (exact, type_name) =
            exact::of_request(request).map_err(|error| not_json("request", error))?;
        Ok(Self { json, canonical_json, exact, type_name })
    }

    /// Makes the claim this request's.
    pub(super) fn identify(self, mut claim: ClaimOp, operation: &str) -> ClaimOp {
        let of = |encoding, bytes| {
            Fingerprint::builder().part(encoding).part(operation).part(bytes).finish()
        };
        let format_1 = of("onceward.run.1", self.canonical_json);
        claim.fingerprint = self.exact.map_or(format_1, |exact| of("onceward.run.2", exact));
        claim.format_1_fingerprint = Some(format_1);
        claim.typed(operation, self.type_name.filter(|_| operation.is_empty()))
    }
}

fn not_json(what: &str, error: serde_json::Error) -> Error {
    let message = format!("the {what} is not JSON: {error}");
    onceward_core::error::with_source(Error::new(ErrorKind::Encoding, message), error)
}

pub(super) fn to_json(what: &str, value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| not_json(what, error))
}

/// The JSON of a handler's value, if decoding it gives that value back.
pub(super) fn to_replayable_json<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<u8>> {
    let json = to_json("handler's value", value)?;
    let decoded = serde_json::from_slice(&json);
    if !matches!(decoded.and_then(|decoded| exact::same_result(value, &decoded)), Ok(true)) {
        let message = format!(
            "this {} would not replay equal, because JSON cannot hold it: look for NaN, infinity, \
             Some(None), an ambiguous untagged enum, or nesting over 127 levels",
            std::any::type_name::<T>()
        );
        return Err(Error::new(ErrorKind::Encoding, message));
    }
    Ok(json)
}

pub(super) fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    // serde's own message would quote the stored value.
    serde_json::from_slice(json).map_err(|error| {
        let (wanted, column) = (std::any::type_name::<T>(), error.column());
        let message = match json {
            NOT_REPLAYABLE => "the work was done, but its value could not be stored".into(),
            _ => format!("the stored result does not decode as {wanted}, at column {column}"),
        };
        Error::new(ErrorKind::Encoding, message)
    })
}
