use std::time::Duration;

use onceward_core::{Scan, TenantName};

use super::{Record, Status};
use crate::{Op, Store, Tenant};

/// Where a listing goes on. It is good for the same listing of the same store.
#[derive(Clone, Debug)]
pub struct Cursor(pub(crate) onceward_core::Cursor);

/// About a thousand records of a listing, in no promised order. It may be empty while more follow.
///
/// A record that does not change during the listing appears in it. One that changes may appear in
/// any of its states, twice, or not at all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The records.
    pub records: Vec<Record>,
    /// Pass this to get the next page. `None` on the last.
    pub next: Option<Cursor>,
}

impl Store {
    /// A page of all live records, to [`import`](Self::import) elsewhere. Start with `None`.
    ///
    /// It needs no encryption key, and an encrypted record arrives encrypted.
    pub fn export(&self, after: Option<Cursor>) -> Op<Page> {
        self.readable_page(None, None, after)
    }

    /// A page of abandoned claims, and of open ones that are at least `open_for` old: work whose
    /// client may never come back. Start with `None`, and see [`resolve`](Self::resolve).
    pub fn unfinished(&self, open_for: Duration, after: Option<Cursor>) -> Op<Page> {
        self.readable_page(None, Some(open_for), after)
    }

    /// Unfinished work whose progress is hidden could pass for work that never began, so there a
    /// record that does not decrypt is an error.
    fn readable_page(
        &self,
        tenant: Option<TenantName>,
        unfinished: Option<Duration>,
        after: Option<Cursor>,
    ) -> Op<Page> {
        let (store, page) = (self.clone(), self.page(tenant, unfinished, after));
        Op::new(move |caller| async move {
            let mut page = page.start(caller).await?;
            for record in page.records.iter_mut().filter(|record| !record.is_readable()) {
                match store.0.decrypted(record.clone()) {
                    Ok(decrypted) => *record = decrypted,
                    Err(error) if unfinished.is_some() => return Err(error),
                    Err(_) => {}
                }
            }
            Ok(page)
        })
    }

    /// A page of records as they are stored.
    pub(crate) fn page(
        &self,
        tenant: Option<TenantName>,
        unfinished: Option<Duration>,
        after: Option<Cursor>,
    ) -> Op<Page> {
        let store = self.clone();
        let scan = Scan {
            tenant,
            unfinished_only: unfinished.is_some(),
            after: after.map(|cursor| cursor.0),
        };
        Op::new(move |_| async move {
            let page = store.0.backend.scan(scan).await?;
            let old_enough = |record: &Record| {
                let age = record.inner.claimed().map(|claimed| page.now.since(claimed).into());
                record.status() != Status::InProgress || age >= unfinished
            };
            let records = page.records.into_iter().map(|record| Record::new(record, page.now));
            Ok(Page { records: records.filter(old_enough).collect(), next: page.next.map(Cursor) })
        })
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
}
