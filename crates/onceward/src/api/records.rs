//! The calls that list, resolve, remove and move records.

use std::time::Duration;

use onceward_core::Span;

use crate::api::store::Store;
use crate::api::tenant::Tenant;
use crate::base::op::Op;
use crate::codec::record::Record;
use crate::reconciler::Reconciler;
use crate::records::import::Imported;
use crate::records::listing::{Cursor, Page};
use crate::records::purge::Purged;
use crate::records::resolve::Resolution;

impl Store {
    /// A page of all live records, to [`import`](Self::import) elsewhere. Start with `None`.
    ///
    /// It needs no encryption key, and an encrypted record arrives encrypted.
    pub fn export(&self, after: Option<Cursor>) -> Op<Page> {
        self.0.readable_page(None, None, after)
    }

    /// A page of the keys in doubt, and of those in progress that are at least `open_for` old: work whose
    /// client may never come back. Start with `None`, and see [`resolve`](Self::resolve).
    pub fn unfinished(&self, open_for: Duration, after: Option<Cursor>) -> Op<Page> {
        self.0.readable_page(None, Some(open_for), after)
    }

    /// A page of the keys in doubt that [reconcilers](Self::reconciler) have given up. They stay in
    /// it until they are settled, so no crash loses them. Start with `None`.
    pub fn given_up(&self, after: Option<Cursor>) -> Op<Page> {
        let page = self.unfinished(Duration::MAX, after);
        Op::new(|caller| async move {
            let mut page = page.start(caller).await?;
            page.records.retain(Record::is_given_up);
            Ok(page)
        })
    }

    /// Settles a key in doubt or in progress, if it is still as `record` shows it. An owner that is
    /// still at work loses its claim.
    ///
    /// ```
    /// use std::time::Duration;
    /// use onceward::{Fingerprint, Outcome, Resolution, Store};
    ///
    /// let store = Store::in_memory()?;
    /// let tenant = store.tenant("shop")?;
    /// drop(tenant.claim("order-1", Fingerprint::of("pay")).blocking()?);
    ///
    /// for stuck in store.unfinished(Duration::from_secs(600), None).blocking()?.records {
    ///     store.resolve(&stuck, Resolution::Fail(b"timed out".to_vec())).blocking()?;
    /// }
    /// assert!(matches!(tenant.claim("order-1", Fingerprint::of("pay")).blocking()?, Outcome::Failed(_)));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Conflict`](crate::ErrorKind::Conflict) if the record has changed, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is finished, since a result is never replaced,
    /// or if its reader could not replay the result. `run` reads JSON, and the HTTP layer what
    /// `encode_response` makes. An encrypted record can be given a result only by a store that has
    /// its key.
    pub fn resolve(&self, record: &Record, resolution: Resolution) -> Op<()> {
        self.0.resolve(record, resolution, Span::default())
    }

    /// Inserts each record whose key is absent, with its state and its expiry. A claim that was open
    /// arrives in doubt. It can be run again: a later state of that claim then replaces the
    /// earlier copy, unless this store has made an attempt of its own. Nothing else is overwritten.
    ///
    /// A store that encrypts stores every record that it or its source can read under its current key. Any other
    /// encrypted record is stored as it is.
    ///
    /// ```
    /// # use onceward::{Fingerprint, Store};
    /// # let (old, new) = (Store::in_memory()?, Store::in_memory()?);
    /// # old.tenant("shop")?.claim("order-1", Fingerprint::of("")).blocking()?;
    /// let mut after = None;
    /// loop {
    ///     let page = old.export(after).blocking()?;
    ///     new.import(page.records).blocking()?;
    ///     let Some(next) = page.next else { break };
    ///     after = Some(next);
    /// }
    /// assert!(new.tenant("shop")?.get("order-1").blocking()?.is_some());
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// # Errors
    /// If any record is over this store's size limits, or is clear text for a store that encrypts and
    /// was not given its keys, none is inserted. Tenants' quotas do not
    /// apply; the store's does.
    pub fn import(&self, records: impl IntoIterator<Item = Record>) -> Op<Imported> {
        self.0.import(records)
    }

    /// A [`Reconciler`] for all tenants.
    pub fn reconciler(&self) -> Reconciler {
        Reconciler::new(self.0.clone(), None)
    }
}

impl Tenant {
    /// [`Store::export`] for this tenant alone.
    pub fn export(&self, after: Option<Cursor>) -> Op<Page> {
        self.store.readable_page(Some(self.name.clone()), None, after)
    }

    /// [`Store::unfinished`] for this tenant alone.
    pub fn unfinished(&self, open_for: Duration, after: Option<Cursor>) -> Op<Page> {
        self.store.readable_page(Some(self.name.clone()), Some(open_for), after)
    }

    /// Removes a finished key, so that **its work can be done again**. Returns whether it was there.
    ///
    /// The next attempt gets new downstream keys, so that a gateway acts again too. For that the
    /// store keeps a mark for one more TTL, which counts as a key.
    ///
    /// ```
    /// use onceward::{Fingerprint, Outcome, Store};
    ///
    /// let tenant = Store::in_memory()?.tenant("shop")?;
    /// let claim = || tenant.claim("order-1", Fingerprint::of("pay")).blocking();
    /// let Outcome::Claimed(first) = claim()? else { panic!("the key is new") };
    /// first.fail("declined").blocking()?;
    ///
    /// assert!(tenant.forget("order-1").blocking()?);
    /// assert!(matches!(claim()?, Outcome::Claimed(_)));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Conflict`](crate::ErrorKind::Conflict) if the key is in progress or in doubt, which is for
    /// [`resolve`](crate::Store::resolve), or if it was used again during this call.
    pub fn forget(&self, key: impl AsRef<[u8]>) -> Op<bool> {
        let (store, id) = (self.store.clone(), self.id(key.as_ref()));
        Op::new(|caller| async move {
            match store.backend.load(&id?, caller).await?.record {
                Some(record) => store.forget(&record, caller).await,
                None => Ok(false),
            }
        })
    }

    /// Removes a key's result, and keeps the key used until its TTL ends. A retry then gets
    /// [`Erased`](crate::ErrorKind::Erased), and never runs the work. Returns whether the key is in use.
    ///
    /// A key in doubt loses its stored request and its steps' values, and stays in doubt. No step that
    /// has ended runs again, so a handler that needs its value cannot finish such a key: resolve it.
    /// One that had a stored request is [given up](Store::given_up).
    /// The fingerprint, the label and your own recovery point stay.
    ///
    /// On an embedded store the bytes leave the journal and the archive in the background, as
    /// [`Stats::pending_erasures`](crate::Stats::pending_erasures) shows. What a claim held while
    /// it was open may stay in free pages of the catalog until the store is compacted.
    ///
    /// ```
    /// use onceward::{ErrorKind, Fingerprint, Outcome, Store};
    ///
    /// let tenant = Store::in_memory()?.tenant("shop")?;
    /// let claim = || tenant.claim("order-1", Fingerprint::of("pay")).blocking();
    /// let Outcome::Claimed(first) = claim()? else { panic!("the key is new") };
    /// first.complete("Ada Lovelace paid").blocking()?;
    ///
    /// assert!(tenant.erase("order-1").blocking()?);
    /// assert_eq!(claim().unwrap_err().kind(), ErrorKind::Erased);
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Conflict`](crate::ErrorKind::Conflict) while an owner is at work on the key.
    pub fn erase(&self, key: impl AsRef<[u8]>) -> Op<bool> {
        let (store, id) = (self.store.clone(), self.id(key.as_ref()));
        Op::new(|caller| async move { store.erase(&id?, caller).await })
    }

    /// Removes the tenant's records and table rows, in paced steps. Its keys are new again afterwards.
    ///
    /// Stop the tenant's traffic first. The results' bytes leave the disk as after
    /// [`erase`](Self::erase). Those of table rows stay until the store is compacted.
    pub fn purge(&self) -> Op<Purged> {
        self.store.purge(&self.name)
    }

    /// A [`Reconciler`] for this tenant alone.
    pub fn reconciler(&self) -> Reconciler {
        Reconciler::new(self.store.clone(), Some(self.name.clone()))
    }
}
