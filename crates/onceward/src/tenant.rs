use std::fmt;

use onceward_core::{Fingerprint, RecordId, Result, TenantName};

use crate::{ClaimOp, Op, Record, Status, Store, Usage};

/// One tenant's view of a [`Store`]. Its keys cannot collide with another tenant's.
#[derive(Clone)]
pub struct Tenant {
    pub(crate) store: Store,
    pub(crate) name: TenantName,
}

impl Tenant {
    /// The tenant's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// Claims `key` for the request with this fingerprint, or says why not.
    ///
    /// ```
    /// use onceward::{Fingerprint, Outcome, Store};
    ///
    /// let tenant = Store::in_memory()?.tenant("shop")?;
    /// let claim = || tenant.claim("order-1", Fingerprint::of("pay 10")).blocking();
    ///
    /// let Outcome::Claimed(first) = claim()? else { panic!("the key is new") };
    /// assert!(matches!(claim()?, Outcome::InProgress(_)));
    /// first.complete("receipt").blocking()?;
    /// assert!(matches!(claim()?, Outcome::Completed(stored) if stored.bytes() == b"receipt"));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn claim(&self, key: impl AsRef<[u8]>, fingerprint: Fingerprint) -> ClaimOp {
        ClaimOp::new(self, key.as_ref(), fingerprint)
    }

    /// Reads a key without claiming it. `None` means that it is new, has expired or was forgotten.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Op<Option<Record>> {
        let (store, id) = (self.store.clone(), self.id(key.as_ref()));
        Op::new(|caller| async move {
            let seen = store.0.backend.load(&id?, caller).await?;
            let record = seen.record.map(|record| Record::new(record, seen.now));
            let record = record.filter(|record| record.status() != Status::Forgotten);
            record.map(|record| store.0.decrypted(record)).transpose()
        })
    }

    /// What the tenant counts against its quota.
    pub fn usage(&self) -> Op<Usage> {
        let tenant = self.clone();
        Op::new(|_| async move { tenant.store.0.backend.usage(&tenant.name).await.map(Usage::new) })
    }

    pub(crate) fn id(&self, key: &[u8]) -> Result<RecordId> {
        self.store.0.settings.limits.check_key(key).map(|()| self.name.id(key))
    }
}

impl fmt::Debug for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tenant").field(&self.name).finish()
    }
}
