//! A year of traffic on a manual clock. A sweep each hour stands for that hour's background work.

use std::ops::Range;
use std::time::Duration;

use onceward::{Claim, Error, Fingerprint, ManualClock, Outcome, Result, Store, Tenant, Work};
use onceward_benches::keys::key;
use onceward_benches::{megabytes, scratch};

use crate::heap_megabytes;

const HOUR: Duration = Duration::from_secs(3600);
const HOURS_IN_A_MONTH: u64 = 730;
/// What the sizing rule adds to a key and its result.
const RECORD_OVERHEAD_BYTES: u64 = 120;
const REQUEST: [u8; 10 << 10] = [7; 10 << 10];

fn claim(tenant: &Tenant, number: u64) -> onceward::ClaimOp {
    tenant.claim(key(number), Fingerprint::of("request"))
}

fn owner(outcome: Result<Outcome>) -> Result<Claim> {
    match outcome? {
        Outcome::Claimed(claim) | Outcome::Recovered(claim) => Ok(claim),
        other => panic!("{other:?}"),
    }
}

pub(crate) fn fill(tenant: &Tenant, keys: Range<u64>) -> Result<()> {
    for first in keys.clone().step_by(5000) {
        let items =
            (first..keys.end.min(first + 5000)).map(|it| (key(it), Fingerprint::of("request")));
        let claims = tenant.claim_many(items).blocking()?.into_iter().map(owner);
        let claims: Vec<_> = claims.collect::<Result<_>>()?;
        let stored = tenant.complete_many(claims.into_iter().map(|claim| (claim, [7; 256])));
        stored.blocking()?.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}

pub(crate) fn put_rows(tenant: &Tenant, rows: u64) -> Result<()> {
    for first in (0..rows).step_by(1000) {
        let write = claim(tenant, 1 << 50 | first).atomically(|transaction| {
            (first..first + 1000).try_for_each(|row| transaction.put("rows", key(row), [7; 64]))?;
            Ok::<_, Error>("")
        });
        write.blocking()?;
    }
    Ok(())
}

/// Twelve requests that are each retried, one with a short TTL, one that is cut off and left to
/// the reconciler, and one of the keys that always fail. Each week a result is erased.
fn usual_hour(store: &Store, clock: &ManualClock, hour: u64) -> Result<()> {
    let (shop, failing) = (store.tenant("shop")?, store.tenant("failing")?);
    for number in hour * 100..hour * 100 + 12 {
        owner(claim(&shop, number).blocking())?.complete([7; 256]).blocking()?;
        assert!(matches!(claim(&shop, number).blocking()?, Outcome::Completed(_)));
    }
    owner(claim(&shop, hour * 100 + 12).ttl(HOUR / 60).blocking())?.complete("").blocking()?;
    drop(claim(&shop, hour * 100 + 13).store_request(&REQUEST[..1000]).blocking()?);
    drop(claim(&failing, hour % 60).store_request(REQUEST).blocking()?);
    if hour.is_multiple_of(7 * 24) {
        shop.erase(key(hour * 100)).blocking()?;
    }
    clock.advance(HOUR);
    let Work::Finish(cut_off) = shop.reconciler().next_blocking()? else { panic!("given up") };
    cut_off.complete([7; 256]).blocking()
}

/// 200,000 requests, 195 MiB of claims that are open at once, 100 retries of each failing key,
/// and a tenant that comes with 20,000 keys and as many rows, and is purged.
fn burst(store: &Store, month: u64) -> Result<()> {
    let (shop, first) = (store.tenant("shop")?, (month + 1) << 32);
    fill(&shop, first..first + 200_000)?;
    let slow = |number| owner(claim(&shop, number).store_request(REQUEST).blocking());
    let claims: Vec<_> = (first + 200_000..first + 220_000).map(slow).collect::<Result<_>>()?;
    let stored = shop.complete_many(claims.into_iter().map(|claim| (claim, [7; 256])));
    stored.blocking()?.into_iter().collect::<Result<()>>()?;
    for number in 0..6000 {
        drop(claim(&store.tenant("failing")?, number % 60).store_request(REQUEST).blocking()?);
    }
    let trial = store.tenant("trial")?;
    fill(&trial, 0..20_000).and_then(|()| put_rows(&trial, 20_000))?;
    trial.purge().blocking().map(drop)
}

pub(crate) fn year(has_bursts: bool) -> Result<()> {
    let (directory, clock) = (scratch(), ManualClock::new());
    let store = Store::builder().ttl(7 * 24 * HOUR).clock(clock.clone()).open(&directory)?;
    println!(
        "| month | most live MB | most disk MB | most MB over twice the live | then heap MB | resident MB |"
    );
    for month in 0..12 {
        if has_bursts {
            burst(&store, month)?;
        }
        let [mut live_max, mut disk_max, mut excess_max] = [f64::MIN; 3];
        for hour in month * HOURS_IN_A_MONTH..(month + 1) * HOURS_IN_A_MONTH {
            usual_hour(&store, &clock, hour)?;
            store.sweep().blocking()?;
            let stats = store.stats().blocking()?;
            let live = (stats.usage.bytes + stats.usage.keys * RECORD_OVERHEAD_BYTES) as f64 / 1e6;
            let disk = stats.disk_bytes as f64 / 1e6;
            (live_max, disk_max) = (live_max.max(live), disk_max.max(disk));
            excess_max = excess_max.max(disk - 2.0 * live);
        }
        let (heap, resident) = (heap_megabytes(), megabytes("VmRSS:"));
        println!(
            "| {} | {live_max:.1} | {disk_max:.1} | {excess_max:.1} | {heap:.1} | {resident:.0} |",
            month + 1
        );
    }
    println!("peak memory: {:.0} MB", megabytes("VmHWM:"));
    Ok(())
}
