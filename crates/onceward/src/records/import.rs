use std::time::SystemTime;

use onceward_core::{
    Blob, Caller, Error, Expect, Result, State, StoredFingerprint, Swap, Swapped, TenantName,
    Timestamp, Token, Version, Write, rules,
};

use super::Record;
use crate::store::Shared;
use crate::{Op, Store, encryption};

/// How many inserts are in flight at once.
const WINDOW: usize = 1024;

/// What [`Store::import`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// Records stored.
    pub inserted: u64,
    /// Records left out because the store has their key already.
    pub present: u64,
    /// Records whose time was over.
    pub expired: u64,
    /// Of all these, the records that stay encrypted as they came, because no key decrypted them.
    pub not_decrypted: u64,
}

impl Record {
    /// A success from another system, to [import](Store::import). Its fingerprint is unknown, so
    /// any request with this key replays it.
    pub fn completed(
        tenant: &str,
        key: impl AsRef<[u8]>,
        result: impl AsRef<[u8]>,
        expires_at: SystemTime,
    ) -> Result<Self> {
        Self::foreign(
            tenant,
            key.as_ref(),
            State::Completed(Blob::from(result.as_ref())),
            expires_at,
        )
    }

    /// A final refusal from another system. See [`completed`](Self::completed).
    pub fn failed(
        tenant: &str,
        key: impl AsRef<[u8]>,
        result: impl AsRef<[u8]>,
        expires_at: SystemTime,
    ) -> Result<Self> {
        Self::foreign(tenant, key.as_ref(), State::Failed(Blob::from(result.as_ref())), expires_at)
    }

    fn foreign(tenant: &str, key: &[u8], state: State, expires_at: SystemTime) -> Result<Self> {
        let expires_at = Timestamp::from(expires_at);
        let written_at = Timestamp::from(SystemTime::now()).min(expires_at);
        let record = onceward_core::Record {
            id: TenantName::new(tenant)?.id(key),
            version: Version::first(Token([0; 16])),
            fingerprint: StoredFingerprint::Unknown,
            attempt: 1,
            created_at: None,
            written_at,
            keep: expires_at.since(written_at),
            state,
            extras: None,
        };
        Ok(Self::new(record, written_at))
    }
}

impl Store {
    /// Inserts each record whose key is absent, with its state and its expiry. It overwrites
    /// nothing, so it can be run again. A claim that was open arrives as abandoned.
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
    /// If any record is over this store's size limits, none is inserted. Tenants' quotas do not
    /// apply; the store's does.
    pub fn import(&self, records: impl IntoIterator<Item = Record>) -> Op<Imported> {
        let store = self.clone();
        let records: Result<Vec<_>> =
            records.into_iter().map(|record| self.0.restorable(record)).collect();
        Op::new(|_| async move {
            let mut imported = Imported::default();
            for window in records?.chunks(WINDOW) {
                let insert = |record: &onceward_core::Record| {
                    store.0.swap(
                        Swap::new(
                            Expect::Vacant,
                            store.0.encryption.encrypt(Write::Restore(record.clone())),
                        ),
                        Caller::Async,
                    )
                };
                let inserts: Vec<_> = window.iter().map(insert).collect();
                for (record, insert) in window.iter().zip(inserts) {
                    imported.not_decrypted += u64::from(record.encrypted_with().is_some());
                    match insert.await? {
                        Swapped::Applied(now) if record.expires_at() <= now => {
                            imported.expired += 1
                        }
                        Swapped::Applied(_) => imported.inserted += 1,
                        Swapped::Refused(_) => imported.present += 1,
                    }
                }
            }
            Ok(imported)
        })
    }
}

impl Shared {
    fn restorable(
        &self,
        Record { inner, plain, read_at }: Record,
    ) -> Result<onceward_core::Record> {
        // What its source has decrypted must not reach a store that would keep it in clear text.
        let inner = plain.filter(|_| self.encryption.is_on()).unwrap_or(inner);
        let inner = self.encryption.decrypt(inner.clone()).unwrap_or(inner);
        let record =
            rules::lapse(&inner, read_at).unwrap_or_else(|| std::sync::Arc::unwrap_or_clone(inner));
        let mut limits = self.settings.limits;
        limits.result += record.encrypted_with().map_or(0, |_| encryption::OVERHEAD_BYTES);
        let checked = || {
            limits.check_tenant(record.id.tenant())?;
            limits.check_key(record.id.key())?;
            limits.check_payload(
                "result",
                record.result().or(record.progress()).unwrap_or_default(),
            )?;
            limits.check_payload("stored request", record.request().unwrap_or_default())?;
            let expires_in =
                SystemTime::from(record.expires_at()).duration_since(SystemTime::now());
            expires_in.map_or(Ok(()), |left| {
                onceward_core::Span::checked("time until expiry", left).map(drop)
            })
        };
        checked().map_err(|error| Error::new(error.kind(), format!("{:?}: {error}", record.id)))?;
        // An export does not say by which rules the fingerprint was made.
        Ok(onceward_core::Record {
            version: Version::first(self.mint_token().as_format_1()),
            ..record
        })
    }
}
