//! The time of each of the operator's calls, at two sizes of a store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward::{Fingerprint, ManualClock, Page, Resolution, Result, Store, internal};
use onceward_benches::keys::key;
use onceward_benches::scratch;
use onceward_engine::fs::OsDirectory;

use crate::traffic::{fill, put_rows};

const ROUNDS: usize = 3;

fn each_page(
    list: impl Fn(Option<onceward::Cursor>) -> onceward::Op<Page>,
    mut visit: impl FnMut(Page) -> Result<()>,
) -> Result<()> {
    let mut next = Some(None);
    while let Some(after) = next {
        let page = list(after).blocking()?;
        next = page.next.clone().map(Some);
        visit(page)?;
    }
    Ok(())
}

/// The store has `keys` results, a tenth as many results and rows of a tenant that is purged, and a
/// hundredth as many keys in doubt.
fn measure(keys: u64) -> Result<Vec<(&'static str, Duration)>> {
    let ([directory, backup, copy], clock) = ([(); 3].map(|()| scratch()), ManualClock::new());
    let open = || Store::builder().clock(clock.clone()).open(&directory);
    let mut times = Vec::new();
    let mut time = |name, call: &mut dyn FnMut() -> Result<()>| {
        let began = Instant::now();
        call().map(|()| times.push((name, began.elapsed())))
    };
    let store = open()?;
    let (shop, trial) = (store.tenant("shop")?, store.tenant("trial")?);
    fill(&shop, 0..keys).and_then(|()| fill(&trial, 0..keys / 10))?;
    put_rows(&trial, keys / 10).and_then(|()| store.sweep().blocking())?;
    let unfinished = |after| store.unfinished(Duration::MAX, after);
    time("list no keys in doubt", &mut || each_page(unfinished, |_| Ok(())))?;
    let in_doubt = (keys..keys + keys / 100).map(|number| (key(number), Fingerprint::of("")));
    drop(shop.claim_many(in_doubt).blocking()?);
    store.sweep().blocking()?;

    time("stats", &mut || store.stats().blocking().map(drop))?;
    time("get", &mut || shop.get(key(1)).blocking().map(drop))?;
    time("list the keys in doubt", &mut || each_page(unfinished, |_| Ok(())))?;
    time("export", &mut || each_page(|after| store.export(after), |_| Ok(())))?;
    let other = Store::open(&copy)?;
    let import = |page: Page| other.import(page.records).blocking().map(drop);
    time("export and import", &mut || each_page(|after| store.export(after), import))?;
    let verify = || internal::block_on(internal::engine(&store)?.verify(Arc::new(|_, _| {})));
    time("verify", &mut || verify().map(drop))?;
    time("backup", &mut || store.backup(&backup).blocking().map(drop))?;
    let resolve = |page: Page| {
        page.records
            .iter()
            .try_for_each(|it| store.resolve(it, Resolution::Fail(vec![])).blocking())
    };
    time("resolve the keys in doubt", &mut || each_page(unfinished, resolve))?;
    time("purge", &mut || trial.purge().blocking().map(drop))?;
    store.sweep().blocking()?;
    let erase = || shop.erase(key(1)).blocking().and_then(|_| store.sweep().blocking());
    time("erase, and remove the bytes", &mut || erase().map(drop))?;
    store.close().blocking()?;

    let compact = || {
        let silent: onceward_engine::Progress = Arc::new(|_, _| {});
        onceward_engine::compact(&OsDirectory::new(directory.path()), Default::default(), &silent)
    };
    time("compact", &mut || compact().map(drop))?;
    time("open", &mut || open().map(drop))?;
    let store = open()?;
    clock.advance(Duration::from_secs(2 * 86_400));
    time("sweep", &mut || store.sweep().blocking().map(drop))?;
    Ok(times)
}

pub(crate) fn compare(keys: u64) -> Result<()> {
    let round = |_| Ok([measure(keys)?, measure(10 * keys)?]);
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
    println!("| call | ms at {keys} keys | at ten times as many | ratio |");
    for (index, (name, _)) in rounds[0][0].iter().enumerate() {
        let [small, large] = [0, 1].map(|size| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[size][index].1).collect();
            times.sort();
            times[ROUNDS / 2].as_secs_f64() * 1e3
        });
        println!("| {name} | {small:.2} | {large:.2} | {:.1} |", large / small);
    }
    Ok(())
}
