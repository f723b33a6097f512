use std::sync::Arc;
use std::time::Duration;

use onceward_core::{Scan, TenantName};

use crate::base::op::Op;
use crate::codec::record::{Record, Status};
use crate::state::store::StoreState;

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

impl StoreState {
    /// Unfinished work whose progress is hidden could pass for work that never began, so there a
    /// record that does not decrypt is an error.
    pub(crate) fn readable_page(
        self: &Arc<Self>,
        tenant: Option<TenantName>,
        unfinished: Option<Duration>,
        after: Option<Cursor>,
    ) -> Op<Page> {
        let (store, page) = (self.clone(), self.page(tenant, unfinished, after));
        Op::new(move |caller| async move {
            let mut page = page.start(caller).await?;
            for record in page.records.iter_mut().filter(|record| !record.is_readable()) {
                match store.decrypted(record.clone()) {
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
        self: &Arc<Self>,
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
            let mut page = store.backend.scan(scan).await?;
            if let Some(unreadable) = page.unreadable.pop() {
                return Err(unreadable.into());
            }
            let old_enough = |record: &Record| {
                let age = record.inner.claimed().map(|claimed| page.now.since(claimed).into());
                record.status() != Status::InProgress || age >= unfinished
            };
            let records = page.records.into_iter().map(|record| Record::new(record, page.now));
            Ok(Page { records: records.filter(old_enough).collect(), next: page.next.map(Cursor) })
        })
    }
}
