//! The health of a store that holds records which its keyring cannot decrypt.
//!
//! No backend knows which encryption keys its records need. So the first health check looks at some
//! records, and later ones at the last record that a claim could not decrypt.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use onceward_core::{Caller, ErrorKind, Record, RecordId, Result, Scan};
use parking_lot::Mutex;

use crate::state::store::StoreState;

/// An embedded store lists its oldest records early, and those are the ones with retired keys.
const SAMPLE_PAGES: usize = 3;

#[derive(Default)]
pub(crate) struct MissingKey {
    needed_by: Mutex<Option<RecordId>>,
    has_sampled: AtomicBool,
}

impl StoreState {
    /// Decrypts a record, and has the health check fail if its key is missing.
    pub(crate) fn decrypt_or_report(&self, record: Arc<Record>) -> Result<Arc<Record>> {
        let id = record.id.clone();
        self.encryption.decrypt(record).inspect_err(|error| {
            if error.kind() == ErrorKind::Encryption {
                *self.missing_key.needed_by.lock() = Some(id);
            }
        })
    }

    /// Fails for as long as a record that is known to need a missing key is stored.
    pub(crate) async fn check_keyring(&self, caller: Caller) -> Result<()> {
        if self.backend.encrypts() && !self.missing_key.has_sampled.load(SeqCst) {
            self.sample().await?;
        }
        let Some(id) = self.missing_key.needed_by.lock().clone() else { return Ok(()) };
        match self.backend.load(&id, caller).await?.record.map(|it| self.encryption.decrypt(it)) {
            Some(Err(error)) if error.kind() == ErrorKind::Encryption => Err(error),
            // Others like it may be left, so the next check looks for them.
            _ => {
                self.missing_key.needed_by.lock().take_if(|known| *known == id);
                self.missing_key.has_sampled.store(false, SeqCst);
                Ok(())
            }
        }
    }

    async fn sample(&self) -> Result<()> {
        let mut after = None;
        for _ in 0..SAMPLE_PAGES {
            let page = self.backend.scan(Scan { after, ..Scan::default() }).await?;
            page.records.into_iter().for_each(|it| drop(self.decrypt_or_report(it.into())));
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        self.missing_key.has_sampled.store(true, SeqCst);
        Ok(())
    }
}
