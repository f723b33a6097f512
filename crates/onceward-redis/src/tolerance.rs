//! Which risks of losing keys the user accepts from a server.

/// What becomes of a server that may lose keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Treatment {
    Refused,
    /// It is used, and its health says so.
    Reported,
    Allowed,
}

#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    pub(crate) eviction: Treatment,
    pub(crate) unsynced: Treatment,
}

impl Tolerance {
    pub(crate) fn of_all(treatment: Treatment) -> Self {
        Self { eviction: treatment, unsynced: treatment }
    }
}
