use std::fmt;
use std::sync::Arc;

use onceward_core::rules::Action;
use onceward_core::{
    Error, ErrorKind, Expect, Reconciled, Span, Swap, Swapped, Version, Write, rules,
};

use crate::base::op::Op;
use crate::codec::record::{Record, Status};
use crate::state::store::StoreState;

/// What really became of unfinished work.
#[derive(Clone)]
#[non_exhaustive]
pub enum Resolution {
    /// It succeeded. Retries replay this result.
    Complete(Vec<u8>),
    /// It was refused for good. Retries replay this result.
    Fail(Vec<u8>),
    /// It never happened. The key is new again. Derived downstream keys stay the same, so a gateway
    /// still deduplicates if it did happen.
    Forget,
    /// It is still to be done. The key stays in doubt, and reconcilers get all their attempts at it
    /// again, also if they had given it up.
    Retry,
}

impl fmt::Debug for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Complete(_) => "Complete",
            Self::Fail(_) => "Fail",
            Self::Forget => "Forget",
            Self::Retry => "Retry",
        })
    }
}

impl StoreState {
    /// The result is kept for its claim's TTL, or for `ttl` if that is longer.
    pub(crate) fn resolve(
        self: &Arc<Self>,
        record: &Record,
        resolution: Resolution,
        ttl: Span,
    ) -> Op<()> {
        let (is_in_doubt, read_at) = (record.status() == Status::Abandoned, record.read_at);
        let (store, record) = (self.clone(), record.inner.clone());
        Op::new(move |caller| async move {
            if record.unfinished().is_none() {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("{:?} is finished already", record.id),
                ));
            }
            let (ttl, token) =
                (store.ttl_after(&record)?.max(ttl), store.mint_token_after(&record));
            let result = |bytes: &[u8]| store.result_for(&record.id, record.result_form(), bytes);
            let act = |action| {
                let plain = store.encryption.decrypt(record.clone())?;
                Ok::<_, Error>(rules::act(&plain, Version::first(token), action))
            };
            let write = match resolution {
                Resolution::Complete(bytes) => act(Action::Complete(result(&bytes)?, ttl))?,
                Resolution::Fail(bytes) => act(Action::Fail(result(&bytes)?, ttl))?,
                Resolution::Forget => rules::never_happened(&record, Version::first(token)),
                Resolution::Retry if !is_in_doubt => {
                    let message =
                        format!("{:?} is not in doubt, so no reconciler takes it", record.id);
                    return Err(Error::new(ErrorKind::InvalidInput, message));
                }
                Resolution::Retry => {
                    let lapsed =
                        rules::lapse(&record, read_at).unwrap_or_else(|| (*record).clone());
                    let mut fresh = lapsed.with_extras(|it| it.reconciled = Reconciled::default());
                    fresh.version = Version::first(token);
                    Write::Restore(fresh)
                }
            };
            // Each renewal encrypts the same recovery point anew.
            let work_of = |stored: &Arc<onceward_core::Record>| {
                store
                    .encryption
                    .decrypt(stored.clone())
                    .unwrap_or(stored.clone())
                    .unfinished()
                    .cloned()
            };
            let mut version = record.version;
            while let Swapped::Refused(seen) =
                store.swap(Swap::new(Expect::Version(version), write.clone()), caller).await?
            {
                // The store's own renewals and lapses change the version, but nothing that was seen.
                let same_work = |now: &Arc<onceward_core::Record>| {
                    now.version.token == version.token
                        && now.version != version
                        && work_of(now) == work_of(&record)
                };
                let changed = || {
                    Error::new(
                        ErrorKind::Conflict,
                        format!("{:?} has changed since it was read", record.id),
                    )
                };
                version = seen.record.filter(|now| same_work(now)).ok_or_else(changed)?.version;
            }
            Ok(())
        })
    }
}
