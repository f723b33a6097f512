//! The threads that every open store has.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use event_listener::Listener;
use onceward_core::Result;

use super::EngineState;
use crate::base::config::Durability;
use crate::base::fault::catch_panic;
use crate::base::pool::spawn;
use crate::open::OpenStore;

/// How long the journal must be idle before its last group is sealed.
const SEAL_INTERVAL: Duration = Duration::from_millis(100);
/// How long an unsynced result waits for a claim whose sync it can share.
const RESULT_SYNC_DELAY: Duration = Duration::from_millis(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Cleaning writes at most this much, and takes at most half of the time.
const CLEANING_BYTES_PER_SECOND: f64 = (16 << 20) as f64;

pub(super) fn start(state: &Arc<EngineState>, upkeep_woken: Receiver<()>) -> Result<()> {
    // Where writes are answered before their sync, one thread must go on writing while the other syncs.
    let writers = if state.store.config.durability == Durability::Synced { 1 } else { 2 };
    for _ in 0..writers {
        run(state, "onceward-writer", |state| {
            state.store.keyspace.journal.run_writer();
            Ok(())
        })?;
    }
    run(state, "onceward-syncer", |state| sync_and_seal(&state.store))?;
    run(state, "onceward-upkeep", move |state| keep_up(state, &upkeep_woken))
}

/// Runs `work` on a new thread, and stops the store if it ends badly.
fn run(
    state: &Arc<EngineState>,
    name: &str,
    work: impl FnOnce(&EngineState) -> Result<()> + Send + 'static,
) -> Result<()> {
    let state = state.clone();
    spawn(name, move || {
        if let Err(error) = catch_panic(|| work(&state)).flatten() {
            state.store.keyspace.journal.stop(error);
        }
    })
}

fn sync_and_seal(store: &OpenStore) -> Result<()> {
    let journal = &store.keyspace.journal;
    loop {
        let (stopped, groups) = (journal.listen_for_stop(), journal.stats().groups);
        journal.check()?;
        match store.config.durability {
            Durability::Synced => _ = stopped.wait_timeout(SEAL_INTERVAL),
            Durability::ClaimsSynced => {
                if let Some(group) = journal.wait_for_unsynced(SEAL_INTERVAL) {
                    stopped.wait_timeout(RESULT_SYNC_DELAY);
                    journal.sync_through(group)?;
                    continue;
                }
            }
            Durability::Relaxed(interval) => {
                stopped.wait_timeout(interval);
                journal.sync()?;
            }
        }
        if journal.stats().groups == groups {
            journal.seal();
        }
    }
}

/// No checkpoint runs merely because time has passed: the journal is durable, and each small
/// checkpoint would waste most of a sector in the archive.
fn keep_up(state: &EngineState, woken: &Receiver<()>) -> Result<()> {
    let OpenStore { keyspace, upkeep, config, .. } = &state.store;
    let [mut next_sweep, mut next_cleaning] = [Instant::now() + SWEEP_INTERVAL; 2];
    let mut was_busy = false;
    loop {
        keyspace.journal.check()?;
        let (backlog, now) = (keyspace.journal.backlog(), keyspace.clock.now());
        let is_time = Instant::now() >= next_sweep;
        let sweeps = is_time && config.background_sweep;
        if backlog.is_due {
            was_busy = true;
            upkeep.checkpoint()?;
        }
        if sweeps && backlog.first_expiry <= now {
            upkeep.sweep_log()?;
        }
        if sweeps && upkeep.first_expiry() <= now {
            upkeep.sweep_step()?;
        }
        if is_time {
            state.watch_machine()?;
            upkeep.end_lapsed_claims()?;
            upkeep.reclaim_space()?;
            let has_more = sweeps && upkeep.first_expiry() <= now;
            if !std::mem::replace(&mut was_busy, has_more) {
                upkeep.shrink()?;
            }
            next_sweep = Instant::now() + if has_more { Duration::ZERO } else { SWEEP_INTERVAL };
        }
        if Instant::now() >= next_cleaning {
            next_cleaning = clean(&state.store)?;
        }
        let _ = woken.recv_deadline(next_sweep.min(next_cleaning));
    }
}

/// Does a step of cleaning, and returns when to do the next.
fn clean(store: &OpenStore) -> Result<Instant> {
    let began = Instant::now();
    let Some(bytes) = store.upkeep.clean_step()? else { return Ok(began + SWEEP_INTERVAL) };
    let at_rate = Duration::from_secs_f64(bytes as f64 / CLEANING_BYTES_PER_SECOND);
    Ok(began + at_rate.max(2 * began.elapsed()))
}
