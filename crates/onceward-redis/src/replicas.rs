use std::time::Duration;

use redis::{Cmd, Value, cmd};

/// How many replicas must have a write before it is acknowledged. See
/// [`Builder::wait_for`](crate::Builder::wait_for).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replicas {
    /// This many have received it, as with `WAIT`.
    Received(u8),
    /// This many have synced it to their append-only file, as with `WAITAOF`. It needs Redis 7.2.
    Synced(u8),
}

impl Replicas {
    pub(crate) fn count(self) -> u8 {
        let (Self::Received(count) | Self::Synced(count)) = self;
        count
    }

    /// The command that waits for the connection's earlier writes to reach `count` replicas.
    pub(crate) fn command(self, count: u8, timeout: Duration) -> Cmd {
        let mut wait = match self {
            Self::Received(_) => cmd("WAIT"),
            Self::Synced(_) => cmd("WAITAOF").arg(0).clone(),
        };
        // With 0 it would wait for ever.
        wait.arg(count).arg(timeout.as_millis().max(1) as u64);
        wait
    }

    /// Judges that command's reply, whose last number counts the replicas.
    pub(crate) fn are_reached(self, reply: &Value) -> bool {
        let reached = reply.as_sequence().map_or(Some(reply), <[Value]>::last);
        matches!(reached, Some(&Value::Int(reached)) if reached >= self.count().into())
    }
}
