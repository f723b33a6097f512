use onceward_core::{
    Caller, Error, ErrorKind, Expect, Record, Result, Seen, State, Swap, Swapped, Version, rules,
};

use crate::store::Shared;
use crate::{Op, Tenant};

impl Tenant {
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
    /// [`Conflict`](ErrorKind::Conflict) if the key is in progress or abandoned, which is for
    /// [`resolve`](crate::Store::resolve), or if it was used again during this call.
    pub fn forget(&self, key: impl AsRef<[u8]>) -> Op<bool> {
        let (store, id) = (self.store.clone(), self.id(key.as_ref()));
        Op::new(|caller| async move {
            match store.0.backend.load(&id?, caller).await?.record {
                Some(record) => store.0.forget(&record, caller).await,
                None => Ok(false),
            }
        })
    }
}

impl Shared {
    /// Forgets a finished record, if it is still as it was read.
    pub(crate) async fn forget(&self, record: &Record, caller: Caller) -> Result<bool> {
        let conflict = |why| Err(Error::new(ErrorKind::Conflict, format!("{:?} {why}", record.id)));
        if record.state == State::Forgotten {
            return Ok(false);
        }
        if record.result().is_none() {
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
