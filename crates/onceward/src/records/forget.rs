use onceward_core::{
    Caller, Error, ErrorKind, Expect, Record, Result, Seen, State, Swap, Swapped, Version, rules,
};

use crate::state::store::StoreState;

impl StoreState {
    /// Forgets a finished record, if it is still as it was read.
    pub(crate) async fn forget(&self, record: &Record, caller: Caller) -> Result<bool> {
        let conflict = |why| Err(Error::new(ErrorKind::Conflict, format!("{:?} {why}", record.id)));
        if record.state == State::Forgotten {
            return Ok(false);
        }
        if !record.is_finished() {
            return conflict("is not finished, so it may yet take effect: resolve it instead");
        }
        let mark = rules::forget(record, Version::first(self.mint_token()));
        match self.swap(Swap::new(Expect::Version(record.version), mark), caller).await? {
            Swapped::Applied(_) => Ok(true),
            Swapped::Refused(Seen { record: None, .. }) => Ok(false),
            Swapped::Refused(Seen { record: Some(now), .. }) if now.state == State::Forgotten => {
                Ok(false)
            }
            Swapped::Refused(_) => conflict("has changed since it was read"),
        }
    }
}
