use std::sync::Arc;
use std::time::SystemTime;

use onceward_core::{
    Blob, Caller, Error, Expect, Result, Span, State, StoredFingerprint, Swap, Swapped, TenantName,
    Timestamp, Token, Version, Write, rules,
};

use crate::base::op::Op;
use crate::codec::encryption::OVERHEAD_BYTES;
use crate::codec::record::Record;
use crate::state::store::StoreState;

/// How many inserts are in flight at once.
const WINDOW: usize = 1024;
/// Redis knows the time of an open claim only to a millisecond or two.
const CREATION_TIME_ERROR: Span = Span::from_micros(5_000);

/// What [`Store::import`](crate::Store::import) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// Records stored.
    pub inserted: u64,
    /// Of those, the records that replaced an earlier copy of their own unfinished work.
    pub replaced: u64,
    /// Records left out because the store has their key already.
    pub present: u64,
    /// Records whose time was over.
    pub expired: u64,
    /// Of all these, the records that stay encrypted as they came, because no key decrypted them.
    pub not_decrypted: u64,
}

impl Record {
    /// A success from another system, to [import](crate::Store::import). Its fingerprint is unknown, so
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

impl StoreState {
    pub(crate) fn import(
        self: &Arc<Self>,
        records: impl IntoIterator<Item = Record>,
    ) -> Op<Imported> {
        let store = self.clone();
        let records: Result<Vec<_>> =
            records.into_iter().map(|record| self.restorable(record)).collect();
        Op::new(|_| async move {
            let mut imported = Imported::default();
            for window in records?.chunks(WINDOW) {
                let put = |record: &onceward_core::Record, expect| {
                    Swap::new(expect, Write::Restore(record.clone()))
                };
                let inserts = window.iter().map(|it| put(it, Expect::Vacant)).collect();
                let mut replacements = Vec::new();
                for (record, swapped) in
                    window.iter().zip(store.swap_all(inserts, Caller::Async).await?)
                {
                    imported.not_decrypted += u64::from(record.encrypted_with().is_some());
                    match swapped {
                        Swapped::Applied(now) if record.expires_at() <= now => {
                            imported.expired += 1
                        }
                        Swapped::Applied(_) => imported.inserted += 1,
                        Swapped::Refused(seen) => {
                            match seen.record.filter(|it| store.is_earlier_copy(it, record)) {
                                Some(copy) => {
                                    replacements.push(put(record, Expect::Version(copy.version)))
                                }
                                None => imported.present += 1,
                            }
                        }
                    }
                }
                for swapped in store.swap_all(replacements, Caller::Async).await? {
                    let replaced = u64::from(matches!(swapped, Swapped::Applied(_)));
                    imported.inserted += replaced;
                    imported.replaced += replaced;
                    imported.present += 1 - replaced;
                }
            }
            Ok(imported)
        })
    }

    /// Whether `found` is an imported copy of the work that `record` shows at a later time.
    fn is_earlier_copy(
        &self,
        found: &Arc<onceward_core::Record>,
        record: &onceward_core::Record,
    ) -> bool {
        let found = self.encryption.decrypt(found.clone()).unwrap_or(found.clone());
        if found.state == State::Forgotten {
            // The key was used again after it was forgotten.
            return record.state != State::Forgotten
                && found.written_at.since(record.created()) <= CREATION_TIME_ERROR;
        }
        // An owner that has ended its claim here has written more than once.
        let is_copy = found.unfinished().is_some() && !found.is_open() && found.version.step == 0;
        let (one, other) = (found.created(), record.created());
        let is_same_work = found.fingerprint == record.fingerprint
            && one.since(other).max(other.since(one)) <= CREATION_TIME_ERROR;
        let is_later = record.is_finished() || record.written_at > found.written_at;
        is_copy && is_same_work && is_later && found.attempt <= record.attempt
    }

    fn restorable(
        &self,
        Record { inner, plain, read_at }: Record,
    ) -> Result<onceward_core::Record> {
        // What its source has decrypted must not reach a store that would keep it in clear text.
        let inner = plain.filter(|_| self.encryption.is_on()).unwrap_or(inner);
        let inner = self.encryption.decrypt(inner.clone()).unwrap_or(inner);
        let record = rules::lapse(&inner, read_at).unwrap_or_else(|| Arc::unwrap_or_clone(inner));
        let mut limits = self.settings.limits;
        limits.result += record.encrypted_with().map_or(0, |_| OVERHEAD_BYTES);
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
            match expires_in {
                Ok(left) if !record.is_kept_until_settled() => {
                    Span::checked("time until expiry", left).map(drop)
                }
                _ => Ok(()),
            }
        };
        checked().map_err(|error| Error::new(error.kind(), format!("{:?}: {error}", record.id)))?;
        self.check_clear_text(record.is_clear_text())?;
        let token = self.mint_token_after(&record);
        Ok(onceward_core::Record { version: Version::first(token), ..record })
    }
}
