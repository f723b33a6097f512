//! On a shared backend no lock shows that a replica died, so live claims keep renewing a lease.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use futures_timer::Delay;
use onceward_core::{Backend, Error, ErrorKind, Result, Span, Swap, Token};
use parking_lot::Mutex;

use crate::base::executor::block_on;

/// Most claims end before a fifth of the lease has passed, and never cost a renewal.
const RENEWALS_PER_LEASE: u32 = 5;
/// With very many claims, each is renewed only this often, which bounds the load on the server.
const RENEWALS_PER_LEASE_MIN: u32 = 2;
const TICKS_PER_LEASE: u32 = 100;
const TICK_MIN: Duration = Duration::from_millis(10);
/// So many renewals in one tick are no burden, and need not be spread.
const RENEWALS_PER_TICK: usize = 256;

/// An open claim, as the thread that renews it sees it.
pub(crate) trait Renewable: Send + Sync {
    /// The swap that extends its liveness lease, unless it is ending.
    fn renewal(&self) -> Option<Swap>;

    fn backend(&self) -> &dyn Backend;
}

struct Watched {
    ownership: Weak<dyn Renewable>,
    renewed_at: Instant,
}

type Claims = Mutex<HashMap<Token, Watched>>;

pub(crate) struct KeepAlive {
    pub(crate) lease: Span,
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

    pub(crate) fn watch(&self, token: Token, ownership: Weak<dyn Renewable>) {
        self.claims.lock().insert(token, Watched { ownership, renewed_at: Instant::now() });
    }

    pub(crate) fn forget(&self, token: Token) {
        self.claims.lock().remove(&token);
    }
}

fn renew_regularly(claims: &Weak<Claims>, lease: Duration) {
    let (tick, mut last_tick) = (TICK_MIN.max(lease / TICKS_PER_LEASE), Instant::now());
    while let Some(claims) = claims.upgrade() {
        let elapsed = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
        let due = take_due(&mut claims.lock(), lease, last_tick, elapsed);
        let due: Vec<_> = due.iter().filter_map(Weak::upgrade).collect();
        let renewals = due.iter().filter_map(|ownership| ownership.renewal()).collect();
        let renewed = due.first().map(|ownership| ownership.backend().renew(renewals));
        drop((due, claims));
        if let Some(renewed) = renewed {
            // A slow server slows the renewals down, but one that hangs must not stop them.
            block_on(or(async { drop(renewed.await) }, Delay::new(lease / RENEWALS_PER_LEASE)));
        }
        thread::sleep(tick.saturating_sub(last_tick.elapsed()));
    }
}

/// The claims to renew `now`, `elapsed` after the last tick. Those that have waited longest go first.
fn take_due(
    claims: &mut HashMap<Token, Watched>,
    lease: Duration,
    now: Instant,
    elapsed: Duration,
) -> Vec<Weak<dyn Renewable>> {
    let share = elapsed.div_duration_f64(lease / RENEWALS_PER_LEASE_MIN);
    let count_max = RENEWALS_PER_TICK.max((claims.len() as f64 * share).ceil() as usize);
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

#[cfg(test)]
mod tests {
    use onceward_core::TokenMint;

    use super::*;

    const LEASE: Duration = Duration::from_secs(10);
    const TICK: Duration = Duration::from_millis(100);

    struct Ended;

    impl Renewable for Ended {
        fn renewal(&self) -> Option<Swap> {
            None
        }

        fn backend(&self) -> &dyn Backend {
            unreachable!("it is never created")
        }
    }

    fn renewed_at(times: impl Iterator<Item = Instant>) -> HashMap<Token, Watched> {
        let tokens = TokenMint::new(1);
        times
            .map(|at| (tokens.mint(), Watched { ownership: Weak::<Ended>::new(), renewed_at: at }))
            .collect()
    }

    #[test]
    fn a_claim_is_due_a_fifth_of_the_lease_after_its_last_renewal() {
        let began = Instant::now();
        let mut claims = renewed_at([began].into_iter());
        let mut is_due = |after| !take_due(&mut claims, LEASE, began + after, TICK).is_empty();
        let due = (1..=60).filter(|&tick| is_due(TICK * tick));
        assert_eq!(Vec::from_iter(due), [20, 40, 60]);
    }

    #[test]
    fn very_many_claims_are_renewed_evenly_within_half_the_lease_and_the_oldest_first() {
        let began = Instant::now();
        let mut claims = renewed_at((0..50_000).map(|it| began + Duration::from_micros(it)));
        let overdue = began + LEASE / 4;
        for tick in 0..50 {
            assert_eq!(take_due(&mut claims, LEASE, overdue + TICK * tick, TICK).len(), 1000);
        }
        assert!(claims.values().all(|claim| claim.renewed_at >= overdue));
    }

    #[test]
    fn a_few_claims_are_renewed_in_one_tick() {
        let began = Instant::now();
        let mut claims = renewed_at(std::iter::repeat_n(began, RENEWALS_PER_TICK));
        assert_eq!(take_due(&mut claims, LEASE, began + LEASE, TICK).len(), RENEWALS_PER_TICK);
    }

    #[test]
    fn a_forgotten_claim_takes_no_memory() {
        let (keep_alive, token) = (KeepAlive::start(LEASE.into()).unwrap(), Token([1; 16]));
        keep_alive.watch(token, Weak::<Ended>::new());
        assert_eq!(keep_alive.claims.lock().len(), 1);
        keep_alive.forget(token);
        assert!(keep_alive.claims.lock().is_empty());
    }
}
