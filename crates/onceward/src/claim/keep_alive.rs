//! On a shared backend no lock shows that a replica died, so live claims keep renewing a lease.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result, Span, Token};
use parking_lot::Mutex;

use super::ownership::Ownership;

/// A claim is renewed at every tick but its first, so two renewals in a row may fail.
const TICKS_PER_LEASE: u32 = 5;

struct Watched {
    ownership: Weak<Ownership>,
    /// Most claims end before their second tick, and never cost a renewal.
    seen_before: bool,
}

pub(crate) struct KeepAlive {
    pub(super) lease: Span,
    claims: Arc<Mutex<HashMap<Token, Watched>>>,
}

impl KeepAlive {
    pub(crate) fn start(lease: Span) -> Result<Self> {
        let claims: Arc<Mutex<HashMap<Token, Watched>>> = Arc::default();
        let watched = Arc::downgrade(&claims);
        let renew = move || {
            while let Some(claims) = watched.upgrade() {
                let due: Vec<_> = (claims.lock().values_mut())
                    .filter_map(|claim| {
                        std::mem::replace(&mut claim.seen_before, true)
                            .then(|| claim.ownership.clone())
                    })
                    .collect();
                due.iter().filter_map(Weak::upgrade).for_each(|ownership| ownership.keep_alive());
                drop(claims);
                thread::sleep(Duration::from(lease) / TICKS_PER_LEASE);
            }
        };
        let spawned = thread::Builder::new().name("onceward-leases".into()).spawn(renew);
        spawned.map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
        })?;
        Ok(Self { lease, claims })
    }

    pub(super) fn watch(&self, ownership: &Arc<Ownership>) {
        let watched = Watched { ownership: Arc::downgrade(ownership), seen_before: false };
        self.claims.lock().insert(ownership.claimed.version.token, watched);
    }

    pub(super) fn forget(&self, ownership: &Ownership) {
        self.claims.lock().remove(&ownership.claimed.version.token);
    }
}
