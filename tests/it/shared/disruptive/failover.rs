//! Three stores go on through failovers of their server, and lose nothing that was acknowledged.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use onceward::{Outcome, Tenant};
use parking_lot::Mutex;

use super::redis_deployments::*;
use super::*;
use crate::support::*;

#[derive(Default)]
struct History {
    sent: AtomicU64,
    over: AtomicBool,
    /// How often each key was handed out as new.
    first_attempts: Mutex<HashMap<u64, u32>>,
    /// Each result that was stored or replayed.
    acknowledged: Mutex<Vec<(u64, Vec<u8>)>>,
    /// The longest that a claim and its completion took, with the claim's retries after errors.
    longest_stall: Mutex<Duration>,
}

impl History {
    fn await_results(&self) {
        let before = self.acknowledged.lock().len();
        eventually(|| self.acknowledged.lock().len() >= before + 1000);
    }

    fn send_duplicates(&self, tenant: &Tenant) {
        while !self.over.load(SeqCst) {
            let (key, began) = (self.sent.fetch_add(1, SeqCst) / 3, Instant::now());
            while !self.over.load(SeqCst) && self.send(tenant, key).is_err() {
                std::thread::yield_now();
            }
            let mut longest = self.longest_stall.lock();
            *longest = began.elapsed().max(*longest);
        }
    }

    fn send(&self, tenant: &Tenant, key: u64) -> onceward::Result<()> {
        let result = match claim(tenant, key.to_be_bytes())? {
            Outcome::Claimed(claim) => {
                *self.first_attempts.lock().entry(key).or_default() += 1;
                let result = namespace().into_bytes();
                claim.complete(&result).blocking()?;
                result
            }
            Outcome::Completed(stored) => stored.bytes().into(),
            _ => return Ok(()),
        };
        self.acknowledged.lock().push((key, result));
        Ok(())
    }
}

fn check_failovers(connect: impl Fn() -> Op<Store>, disturb: impl Fn(&History) + Sync) {
    let history = History::default();
    let tenants = [(); 3].map(|()| connect().blocking().unwrap().tenant("shop").unwrap());
    std::thread::scope(|scope| {
        for tenant in tenants.iter().cycle().take(24) {
            scope.spawn(|| history.send_duplicates(tenant));
        }
        let disturbed =
            scope.spawn(|| (history.await_results(), disturb(&history), history.await_results()));
        let disturbed = disturbed.join();
        history.over.store(true, SeqCst);
        disturbed.unwrap();
    });
    let (acknowledged, mut lost) = (history.acknowledged.into_inner(), 0);
    for (chunk, tenant) in acknowledged.chunks(200).zip(tenants.iter().cycle()) {
        let read = |(key, _): &(u64, _)| tenant.get(key.to_be_bytes()).into_future();
        for ((_, result), record) in chunk.iter().zip(together(chunk.iter().map(read))) {
            lost += usize::from(record.unwrap().is_none_or(|it| it.result() != Some(result)));
        }
    }
    let first_attempts = history.first_attempts.into_inner();
    let twice = first_attempts.values().filter(|&&count| count > 1).count();
    println!(
        "{} keys, {twice} handed out twice; {} acknowledged results, {lost} lost",
        first_attempts.len(),
        acknowledged.len(),
    );
    assert_eq!((lost, twice), (0, 0));
}

#[test]
#[ignore = "needs servers"]
fn a_url_with_both_hosts_follows_the_promoted_standby() {
    run_script(&["--pair"]);
    let (url, name) = (postgres_url(&["standby", "primary"]), namespace());
    let connect =
        || Server::Postgres.connect(&url, &name, Store::builder(), Duration::from_secs(5));
    check_failovers(connect, |_| fail_postgres_over());
}

#[derive(Clone, Copy, Debug)]
enum Cause {
    /// The command that starts a planned failover.
    Planned(&'static str),
    Crash,
    /// The primary wakes up afterwards, and still takes itself for one.
    Freeze,
}

fn fail_over(deployment: Deployment, cause: Cause, history: &History) {
    if deployment == Deployment::Cluster {
        // A cluster refuses to replace the same primary twice within two node time-outs, and each
        // server is the primary in every second round.
        std::thread::sleep(MARKED_DOWN_AFTER + Duration::from_millis(250));
    }
    let (primary, replicas) = deployment.settle();
    let await_successor = || {
        eventually(|| replicas.iter().any(|replica| is_primary(replica)));
        history.await_results();
    };
    match cause {
        Cause::Planned(command) => {
            // A store that only renews must follow too.
            let idle = deployment.builder().prefix(namespace()).connect().blocking().unwrap();
            let held = onceward_testkit::claimed(claim(&idle.tenant("shop").unwrap(), "key"));
            let leader = if deployment == Deployment::Sentinel { "sentinel2" } else { replicas[0] };
            tell::<()>(leader, command);
            await_successor();
            held.complete("paid").blocking().unwrap();
        }
        Cause::Crash => {
            run_script(&["--stop", primary]);
            await_successor();
            run_script(&["--start", primary]);
        }
        Cause::Freeze => {
            let _frozen = freeze(primary);
            await_successor();
        }
    }
    deployment.settle();
    history.await_results();
}

/// The stores have the default settings. `ONCEWARD_FAILOVERS` sets the number of failovers.
fn check_redis(deployment: Deployment, causes: &[Cause], count: u64) {
    deployment.settle();
    let builder = deployment.builder().prefix(namespace());
    let disturb = |history: &History| {
        let mut longest = Duration::ZERO;
        for (round, &cause) in (1..=rounds("ONCEWARD_FAILOVERS", count)).zip(causes.iter().cycle())
        {
            fail_over(deployment, cause, history);
            let stall = std::mem::take(&mut *history.longest_stall.lock());
            println!("{deployment:?} {round}: {cause:?}, stalled for {stall:.1?}");
            longest = longest.max(stall);
        }
        println!("{deployment:?}: the longest stall was {longest:.1?}");
    };
    check_failovers(|| builder.clone().connect(), disturb);
}

#[test]
#[ignore = "needs servers"]
fn with_the_defaults_no_failover_behind_sentinel_loses_a_key() {
    let planned = Cause::Planned("SENTINEL FAILOVER keys");
    check_redis(Deployment::Sentinel, &[planned, Cause::Crash, planned, Cause::Freeze], 2);
}

#[test]
#[ignore = "needs servers"]
fn with_the_defaults_no_failover_in_a_cluster_loses_a_key() {
    let [planned, forced] = ["CLUSTER FAILOVER", "CLUSTER FAILOVER FORCE"].map(Cause::Planned);
    check_redis(Deployment::Cluster, &[Cause::Crash, planned, forced, Cause::Freeze], 3);
}
