//! Between what callers see and what is stored: encryption, recovery points, and a record's view.

pub(crate) mod encryption;
pub(crate) mod progress;
pub(crate) mod record;
