use std::fmt;
use std::sync::Arc;

use onceward_core::rules::Action;
use onceward_core::{Error, ErrorKind, Fingerprint, RecordId, Result, TenantName};

use crate::base::op::Op;
use crate::base::stats::Usage;
use crate::claim::batch::collect;
use crate::claim::batch_op::ClaimManyOp;
use crate::claim::endings::end_all;
use crate::claim::guard::Claim;
use crate::claim::request::{ClaimOp, Options};
use crate::codec::record::{Record, Status};
use crate::state::store::StoreState;
use crate::tables::table::Table;

/// One tenant's view of a [`Store`](crate::Store). Its keys cannot collide with another tenant's.
#[derive(Clone)]
pub struct Tenant {
    pub(crate) store: Arc<StoreState>,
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
    #[inline]
    pub fn claim(&self, key: impl AsRef<[u8]>, fingerprint: Fingerprint) -> ClaimOp {
        ClaimOp::new(&self.store, &self.name, key.as_ref(), fingerprint)
    }

    /// Claims up to 20,000 keys together, and gives each its own answer, in order.
    ///
    /// An embedded store needs one sync for the new keys. A shared backend needs a request for every
    /// 64. Of two equal keys the first wins, and the second never waits for it.
    ///
    /// ```
    /// use onceward::{Fingerprint, Outcome, Store};
    ///
    /// let tenant = Store::in_memory()?.tenant("shop")?;
    /// let messages = ["m1", "m2", "m1"].map(|id| (id, Fingerprint::of("ship")));
    /// let mut done = Vec::new();
    /// for outcome in tenant.claim_many(messages).blocking()? {
    ///     if let Outcome::Claimed(claim) = outcome? {
    ///         done.push((claim, "shipped"));
    ///     }
    /// }
    /// let stored = tenant.complete_many(done).blocking()?;
    /// assert!(stored.len() == 2 && stored.iter().all(Result::is_ok));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// # Errors
    /// The outer error is for a batch that is too large, and changes nothing. Each item can fail
    /// alone, as a [`ClaimOp`] can.
    pub fn claim_many(
        &self,
        items: impl IntoIterator<Item = (impl AsRef<[u8]>, Fingerprint)>,
    ) -> ClaimManyOp {
        let claims =
            collect(items.into_iter().map(|(key, fingerprint)| self.claim(key, fingerprint)));
        ClaimManyOp { store: self.store.clone(), claims, options: Options::default() }
    }

    /// Stores the successes of up to 20,000 of this tenant's claims together, and gives each its
    /// own answer, in order. See [`claim_many`](Self::claim_many).
    ///
    /// # Errors
    /// The outer error is for a batch that is too large, and leaves all its keys in doubt. Each item can
    /// fail alone, as [`Claim::complete`] can. Another tenant's or store's claim fails with
    /// [`InvalidInput`](ErrorKind::InvalidInput), and is left in doubt.
    pub fn complete_many(
        &self,
        items: impl IntoIterator<Item = (Claim, impl AsRef<[u8]>)>,
    ) -> Op<Vec<Result<()>>> {
        let endings = collect(items.into_iter().map(|(claim, result)| {
            let id = &claim.ownership().claimed.id;
            let is_own = Arc::ptr_eq(&claim.ownership().store, &self.store)
                && id.tenant_prefix() == self.name.prefix();
            let action = match is_own {
                true => claim.result_action(result.as_ref(), Action::Complete),
                false => Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("{id:?} is another tenant's or store's"),
                )),
            };
            (claim, action)
        }));
        let store = self.store.clone();
        Op::new(|caller| async move { Ok(end_all(&store, endings?, caller).await) })
    }

    /// Reads a key without claiming it. `None` means that it is new, has expired or was forgotten.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Op<Option<Record>> {
        let (store, id) = (self.store.clone(), self.id(key.as_ref()));
        Op::new(|caller| async move {
            let seen = store.backend.load(&id?, caller).await?;
            let record = seen.record.map(|record| Record::new(record, seen.now));
            let record = record.filter(|record| record.status() != Status::Forgotten);
            record.map(|record| store.decrypted(record)).transpose()
        })
    }

    /// What the tenant counts against its quota.
    pub fn usage(&self) -> Op<Usage> {
        let tenant = self.clone();
        Op::new(|_| async move { tenant.store.backend.usage(&tenant.name).await.map(Usage::new) })
    }

    /// The table with this name, which is empty until something is put in it.
    pub fn table(&self, name: impl Into<String>) -> Table {
        Table { store: self.store.clone(), tenant: self.name.clone(), name: name.into() }
    }

    pub(crate) fn id(&self, key: &[u8]) -> Result<RecordId> {
        self.store.id(&self.name, key)
    }
}

impl fmt::Debug for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tenant").field(&self.name).finish()
    }
}
