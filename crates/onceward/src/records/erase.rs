use std::sync::Arc;

use onceward_core::{
    Caller, Error, ErrorKind, Expect, Record, RecordId, Result, Seen, State, Swap, Swapped,
    Timestamp, Version, Write, rules,
};

use crate::codec::progress::Progress;
use crate::state::store::StoreState;

impl StoreState {
    /// Says whether the key is in use.
    pub(crate) async fn erase(&self, id: &RecordId, caller: Caller) -> Result<bool> {
        let mut seen = self.backend.load(id, caller).await?;
        loop {
            let Seen { record: Some(record), now } = seen else { return Ok(false) };
            let Some(erased) = self.erased(&record, now)? else {
                return Ok(record.state != State::Forgotten);
            };
            let token = self.mint_token_after(&record);
            let write = Write::Restore(Record { version: Version::first(token), ..erased });
            match self.swap(Swap::new(Expect::Version(record.version), write), caller).await? {
                Swapped::Applied(_) => return Ok(true),
                Swapped::Refused(changed) => seen = changed,
            }
        }
    }

    /// The record without its values and with the same expiry, unless it has none.
    fn erased(&self, stored: &Arc<Record>, now: Timestamp) -> Result<Option<Record>> {
        if stored.is_held(now) {
            let message =
                format!("{:?} is in progress: erase it when its owner is done", stored.id);
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        // This needs no encryption key, because the ciphertext that stays is not touched.
        if stored.unfinished().is_none() {
            return Ok(stored
                .result()
                .map(|_| Record { state: State::Erased, ..Record::clone(stored) }));
        }
        let plain = self.encryption.decrypt(stored.clone())?;
        let plain = rules::lapse(&plain, now).unwrap_or_else(|| Arc::unwrap_or_clone(plain));
        let mut erased = plain.clone().with_extras(|extras| {
            // No reconciler can finish it now, so it must show among the keys that need an operator.
            extras.reconciled.is_given_up |= extras.request.take().is_some();
        });
        if let State::Abandoned(work) | State::TurnedAway(work) = &mut erased.state
            && let Some(progress) = &mut work.progress
        {
            let Progress { own, history } = Progress::decode(Some(progress));
            *progress = Progress::encode(own, &history.without_text()).as_slice().into();
        }
        Ok((erased != plain).then_some(erased))
    }
}
