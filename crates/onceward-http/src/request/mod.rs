//! What identifies a request: its key and its fingerprint.

pub(crate) mod canonical;
pub(crate) mod fields;
pub(crate) mod fingerprint;
pub(crate) mod kept;
pub(crate) mod key;
pub(crate) mod uri;
