//! The three threads that every open store has.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use event_listener::Listener;
use onceward_core::Result;

use super::Shared;
use crate::base::config::Durability;
use crate::base::fault::catch_panic;
use crate::base::workers::spawn;
use crate::open::OpenStore;

/// How long the journal must be idle before its last group is sealed.
const SEAL_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn start(shared: &Arc<Shared>, upkeep_woken: Receiver<()>) -> Result<()> {
    run(shared, "onceward-writer", |shared| {
        shared.store.keyspace.journal.run_writer();
        Ok(())
    })?;
    run(shared, "onceward-syncer", |shared| sync_and_seal(&shared.store))?;
    run(shared, "onceward-upkeep", move |shared| keep_up(shared, &upkeep_woken))
}

/// Runs `work` on a new thread, and stops the store if it ends badly.
fn run(
    shared: &Arc<Shared>,
    name: &str,
    work: impl FnOnce(&Shared) -> Result<()> + Send + 'static,
) -> Result<()> {
    let shared = shared.clone();
    spawn(name, move || {
        if let Err(error) = catch_panic(|| work(&shared)).flatten() {
            shared.store.keyspace.journal.stop(error);
        }
    })
}

fn sync_and_seal(store: &OpenStore) -> Result<()> {
    let journal = &store.keyspace.journal;
    let interval = match store.config.durability {
        Durability::Synced => SEAL_INTERVAL,
        Durability::Relaxed(interval) => interval,
    };
    loop {
        let (stopped, groups) = (journal.listen_for_stop(), journal.stats().groups);
        journal.check()?;
        stopped.wait_timeout(interval);
        if store.config.durability != Durability::Synced {
            journal.sync()?;
        }
        if journal.stats().groups == groups {
            journal.seal();
        }
    }
}

/// No checkpoint runs merely because time has passed: the journal is durable, and each small
/// checkpoint would waste most of a sector in the archive.
fn keep_up(shared: &Shared, woken: &Receiver<()>) -> Result<()> {
    let (OpenStore { keyspace, upkeep, config, .. }, mut next_sweep) =
        (&shared.store, Instant::now() + SWEEP_INTERVAL);
    loop {
        keyspace.journal.check()?;
        let (backlog, now) = (keyspace.journal.backlog(), keyspace.clock.now());
        let is_time = Instant::now() >= next_sweep;
        let sweeps = is_time && config.background_sweep;
        if backlog.fills_the_ring || sweeps && backlog.first_expiry <= now {
            upkeep.checkpoint()?;
        }
        if sweeps && upkeep.first_expiry() <= now {
            upkeep.sweep_step()?;
        }
        if is_time {
            shared.watch_machine()?;
            upkeep.end_lapsed_claims()?;
            upkeep.reclaim_space()?;
            let has_more = sweeps && upkeep.first_expiry() <= now;
            next_sweep = Instant::now() + if has_more { Duration::ZERO } else { SWEEP_INTERVAL };
        }
        let _ = woken.recv_deadline(next_sweep);
    }
}
