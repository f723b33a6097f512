//! On a shared backend no lock shows that a replica died, so live claims keep renewing a lease.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use futures_timer::Delay;
use onceward_core::{Error, ErrorKind, Result, Span, Token};
use parking_lot::Mutex;

use super::ownership::Ownership;
use crate::op::block_on;

/// Most claims end before a fifth of the lease has passed, and never cost a renewal.
const RENEWALS_PER_LEASE: u32 = 5;
/// With very many claims, each is renewed only this often, which bounds the load on the server.
const RENEWALS_PER_LEASE_MIN: u32 = 2;
const TICKS_PER_LEASE: u32 = 100;
const TICK_MIN: Duration = Duration::from_millis(10);
/// So many renewals in one tick are no burden, and need not be spread.
const RENEWALS_PER_TICK: usize = 256;

struct Watched {
    ownership: Weak<Ownership>,
    renewed_at: Instant,
}

type Claims = Mutex<HashMap<Token, Watched>>;

pub(crate) struct KeepAlive {
    pub(super) lease: Span,
    claims: Arc<Claims>,
}

impl KeepAlive {
    pub(crate) fn start(lease: Span) -> Result<Self> {
        let claims = Arc::<Claims>::default();
        let watched = Arc::downgrade(&claims);
        let thread = thread::Builder::new().name("onceward-leases".into());
        thread.spawn(move || renew_regularly(&watched, lease.into())).map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
        })?;
        Ok(Self { lease, claims })
    }

    pub(super) fn watch(&self, ownership: &Arc<Ownership>) {
        let watched = Watched { ownership: Arc::downgrade(ownership), renewed_at: Instant::now() };
        self.claims.lock().insert(ownership.claimed.version.token, watched);
    }

    pub(super) fn forget(&self, ownership: &Ownership) {
        self.claims.lock().remove(&ownership.claimed.version.token);
    }
}

fn renew_regularly(claims: &Weak<Claims>, lease: Duration) {
    let (tick, mut last_tick) = (TICK_MIN.max(lease / TICKS_PER_LEASE), Instant::now());
    while let Some(claims) = claims.upgrade() {
        let elapsed = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
        let due = take_due(&mut claims.lock(), lease, elapsed);
        let due: Vec<_> = due.iter().filter_map(Weak::upgrade).collect();
        let renewals = due.iter().filter_map(|ownership| ownership.renewal()).collect();
        let renewed = due.first().map(|ownership| ownership.store.0.backend.renew(renewals));
        drop((due, claims));
        if let Some(renewed) = renewed {
            // A slow server slows the renewals down, but one that hangs must not stop them.
            block_on(or(async { drop(renewed.await) }, Delay::new(lease / RENEWALS_PER_LEASE)));
        }
        thread::sleep(tick.saturating_sub(last_tick.elapsed()));
    }
}

/// The claims to renew now, `elapsed` after the last tick. Those that have waited longest go first.
fn take_due(
    claims: &mut HashMap<Token, Watched>,
    lease: Duration,
    elapsed: Duration,
) -> Vec<Weak<Ownership>> {
    let share = elapsed.div_duration_f64(lease / RENEWALS_PER_LEASE_MIN);
    let count_max = RENEWALS_PER_TICK.max((claims.len() as f64 * share).ceil() as usize);
    let now = Instant::now();
    let mut due: Vec<_> = (claims.values_mut())
        .filter(|claim| now - claim.renewed_at >= lease / RENEWALS_PER_LEASE)
        .collect();
    if due.len() > count_max {
        due.select_nth_unstable_by_key(count_max, |claim| claim.renewed_at);
        due.truncate(count_max);
    }
    due.iter_mut().for_each(|claim| claim.renewed_at = now);
    due.iter().map(|claim| claim.ownership.clone()).collect()
}
