//! Responses: their bodies, their stored form, what they mean for a key, and the layer's own.

pub(crate) mod body;
pub(crate) mod disposition;
pub(crate) mod grpc_status;
pub(crate) mod problem;
pub(crate) mod stored;
