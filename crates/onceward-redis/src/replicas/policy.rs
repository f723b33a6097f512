//! Which replicas a write waits for, and which requests wait at all.

/// The fewest replicas that must have a write before it is acknowledged. See
/// [`Builder::wait_for`](crate::Builder::wait_for).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replicas {
    /// This many have received it, as with `WAIT`.
    Received(u8),
    /// This many have synced it to their append-only file, as with `WAITAOF`. It needs Redis 7.2,
    /// and replicas with `appendonly yes` and `appendfsync always`.
    Synced(u8),
}

impl Replicas {
    pub(crate) fn count(self) -> usize {
        let (Self::Received(count) | Self::Synced(count)) = self;
        count.into()
    }
}

/// What a failover may do to acknowledged writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failover {
    KeepsAll,
    MayLose,
}

/// Whom a write waits for.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) failover: Failover,
    pub(crate) least: Option<Replicas>,
}

/// Whether one request waits for the replicas.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Answer {
    OnceReplicated,
    /// For renewals and listings, which promise nobody anything.
    AtOnce,
}
