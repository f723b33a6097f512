use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onceward_core::{Result, TenantName};

use crate::api::builder::Builder;
use crate::api::close::CloseOp;
use crate::api::tenant::Tenant;
use crate::base::op::Op;
use crate::base::policy::Policy;
use crate::base::stats::Stats;
use crate::base::telemetry::set_gauges;
use crate::state::store::StoreState;

/// A store of idempotency records. Clones share it.
///
/// When the last handle and the last claim are dropped, it closes and unlocks its directory. That
/// one drop waits for the disk; use [`close`](Self::close) to keep the wait off an executor.
///
/// Handles belong to the process that opened the store. In a forked child their calls fail with
/// [`Closed`](crate::ErrorKind::Closed), and dropping them does nothing.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<StoreState>);

impl Store {
    /// Opens the store in `directory` with the default settings. See [`Builder::open`].
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        Self::builder().open(directory)
    }

    /// A store in memory with the default settings, for tests.
    pub fn in_memory() -> Result<Self> {
        Self::builder().in_memory()
    }

    /// The default settings, to change.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A tenant's view of the store. Tenants need no creating, and this does no I/O.
    ///
    /// # Errors
    /// If the name is empty or over the limit, and in a forked child.
    pub fn tenant(&self, name: impl AsRef<str>) -> Result<Tenant> {
        self.0.refuse_fork()?;
        self.0.settings.limits.check_tenant(name.as_ref())?;
        Ok(Tenant { store: self.0.clone(), name: TenantName::new(name.as_ref())? })
    }

    /// Overrides one tenant's TTL and quota for its later claims. Policies are configuration:
    /// set them again after each opening, and on each replica.
    ///
    /// ```
    /// use onceward::{ErrorKind, Fingerprint, Policy, Quota, Store};
    ///
    /// let store = Store::in_memory()?;
    /// store.set_policy("trial", Policy::new().quota(Quota::new().keys(1)))?;
    /// let trial = store.tenant("trial")?;
    /// trial.claim("first", Fingerprint::of("")).blocking()?;
    /// let refused = trial.claim("second", Fingerprint::of("")).blocking().unwrap_err();
    /// assert_eq!(refused.kind(), ErrorKind::QuotaExceeded);
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn set_policy(&self, tenant: impl AsRef<str>, policy: Policy) -> Result<()> {
        self.0.set_policy(self.tenant(tenant)?.name, policy)
    }

    /// Frees the memory and disk of expired records now, and counts them. Records are freed in
    /// batches, so one may wait for neighbours that expire within 1% of its TTL, or a second.
    ///
    /// An embedded store also finishes its [erasures](crate::Tenant::erase), and rewrites files that
    /// are mostly dead, without the pauses that it makes for both in the background.
    pub fn sweep(&self) -> Op<u64> {
        let store = self.clone();
        Op::new(|_| async move { store.0.backend.sweep().await })
    }

    /// What the store holds, and what it has done since it was opened. With the `metrics` feature,
    /// this also sets the gauges. On a shared backend it counts the server's records, in pages.
    pub fn stats(&self) -> Op<Stats> {
        let store = self.clone();
        Op::new(|_| async move {
            let stats = Stats::new(store.0.counters.read(), store.0.backend.stats().await?);
            let keys_given_up = store.0.keys_given_up().min(stats.keys_in_doubt);
            let stats = Stats { keys_given_up, ..stats };
            set_gauges(&stats);
            Ok(stats)
        })
    }

    /// Succeeds if the store would take a new claim, and otherwise says why not.
    ///
    /// It also fails while a record is known to need an encryption key that is missing. The first
    /// check looks at about 3,000 records for that, and claims report any that they meet.
    pub fn health(&self) -> Op<()> {
        let store = self.clone();
        Op::new(|caller| async move {
            store.0.open_claims.check()?;
            store.0.backend.health().await?;
            store.0.check_clear_text(true)?;
            store.0.check_keyring(caller).await
        })
    }

    /// Copies an embedded store while claims go on, and counts the records.
    ///
    /// The copy is itself a store. It is of one moment, holds all that was acknowledged before the
    /// call, and is verified as it is written. Claims that were open are in doubt in it.
    ///
    /// `destination` is an empty directory, or an earlier backup of this store that has taken no
    /// write. Then only what is new is copied, and the earlier backup stays whole if this one fails.
    /// With [`multi_process`](Builder::multi_process) the host writes it, and must see the same path.
    ///
    /// ```
    /// # use onceward::{Fingerprint, Store};
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let (store, destination) = (Store::in_memory()?, scratch.path().join("backup"));
    /// store.tenant("shop")?.claim("order-1", Fingerprint::of("")).blocking()?;
    /// assert_eq!(store.backup(&destination).blocking()?, 1);
    /// assert!(Store::open(&destination)?.tenant("shop")?.get("order-1").blocking()?.is_some());
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn backup(&self, destination: impl AsRef<Path>) -> Op<u64> {
        let (store, destination) = (self.clone(), PathBuf::from(destination.as_ref()));
        Op::new(|_| async move { store.0.backend.backup(&destination).await })
    }

    /// Refuses new claims on every handle, lets open ones finish, and closes the store.
    ///
    /// ```
    /// # use onceward::{ErrorKind, Store};
    /// let store = Store::in_memory()?;
    /// store.close().timeout(std::time::Duration::from_secs(10)).blocking()?;
    /// assert_eq!(store.health().blocking().unwrap_err().kind(), ErrorKind::Closed);
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn close(&self) -> CloseOp {
        CloseOp::new(self.clone())
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_lite::future::poll_once;
    use onceward_core::Fingerprint;

    use super::*;
    use crate::base::executor::block_on;

    #[test]
    fn a_key_takes_no_memory_once_its_last_waiter_has_left() {
        let store = Store::in_memory().unwrap();
        let claim = || store.tenant("shop").unwrap().claim("key", Fingerprint::of(""));
        let _owner = claim().blocking().unwrap();
        let [mut first, mut last] = [(); 2].map(|()| claim().wait(Duration::MAX).into_future());
        assert!([&mut first, &mut last].into_iter().all(|it| block_on(poll_once(it)).is_none()));
        drop(first);
        assert_eq!(store.0.waiters.keys(), 1);
        drop(last);
        assert_eq!(store.0.waiters.keys(), 0);
    }
}
