use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use crate::base::op::Op;
use crate::claim::ownership::Ownership;
use crate::codec::progress::Progress;

/// What a handler may know and do about its claim. It cannot end the claim, and does not keep it
/// open. The methods are those of [`Claim`](crate::Claim).
#[derive(Clone)]
pub struct Attempt(pub(crate) Arc<Ownership>);

impl Attempt {
    /// 1 for a new key, and one more for each owner since.
    pub fn number(&self) -> u32 {
        self.0.claimed.attempt
    }

    /// The last recovery point that an earlier attempt saved.
    pub fn progress(&self) -> Option<&[u8]> {
        Progress::decode(self.0.claimed.progress()).own
    }

    /// The tenant's name.
    pub fn tenant(&self) -> &str {
        self.0.claimed.id.tenant()
    }

    /// The key.
    pub fn key(&self) -> &[u8] {
        self.0.claimed.id.key()
    }

    /// The request that this or an earlier attempt [stored](crate::ClaimOp::store_request).
    pub fn request(&self) -> Option<&[u8]> {
        self.0.claimed.request()
    }

    /// When the earlier attempt was given up: its guard was dropped, its lease ended, or the store
    /// was opened after a crash. `None` on the first attempt.
    pub fn abandoned_at(&self) -> Option<SystemTime> {
        self.0.abandoned_at.map(SystemTime::from)
    }

    /// A UUID to send as the idempotency key of a downstream call. It is the same in every
    /// attempt, and by default even in a store that has lost the key: see
    /// [`DownstreamKeys`](crate::DownstreamKeys).
    pub fn downstream_key(&self) -> String {
        self.0.claimed.downstream_key().unwrap_or_default()
    }

    /// Stores a recovery point for any later attempt, and renews the lease.
    pub fn save_progress(&self, progress: impl AsRef<[u8]>) -> Op<()> {
        let own = self.0.store.settings.limits.payload("recovery point", progress.as_ref());
        self.0.renew(|ownership, stored| {
            let progress = Progress::encode(Some(&own?), &Progress::decode(stored).history);
            ownership
                .store
                .settings
                .limits
                .progress(&progress, ownership.claimed.request())
                .map(Some)
        })
    }

    /// Starts the lease again. Without a lease, it only confirms that the claim still holds.
    pub fn renew(&self) -> Op<()> {
        self.0.renew(|_, _| Ok(None))
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {} at {:?}", self.number(), self.0.claimed.id)
    }
}
