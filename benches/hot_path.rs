//! The hot path, beside one redb transaction for each call.
#![allow(missing_docs)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use onceward::{Fingerprint, Outcome, Store};
use onceward_benches::keys::{Key, key};
use onceward_benches::peers::Peer;
use onceward_benches::peers::onceward::Onceward;
use onceward_benches::peers::redb::Redb;
use redb::ReadableTable;

const RESULT: [u8; 256] = [7; 256];

type Request<'a> = &'a (dyn Fn(&Key) + Sync);

/// One iteration is one request from each of `threads` threads, each with a fresh key.
fn contend(
    criterion: &mut Criterion,
    name: &str,
    threads: u64,
    contenders: &[(&str, Request<'_>)],
) {
    let (mut group, issued) = (criterion.benchmark_group(name), AtomicU64::new(0));
    group
        .throughput(Throughput::Elements(threads))
        .sample_size(10)
        .warm_up_time(Duration::from_secs(1));
    for (name, request) in contenders {
        let timed = |iterations| {
            let began = Instant::now();
            std::thread::scope(|scope| {
                for _ in 0..threads {
                    scope.spawn(|| {
                        (0..iterations).for_each(|_| request(&key(issued.fetch_add(1, Relaxed))))
                    });
                }
            });
            began.elapsed()
        };
        group.bench_function(*name, |bencher| bencher.iter_custom(timed));
    }
}

fn claim_and_complete(criterion: &mut Criterion) {
    for threads in [1, 64] {
        let (onceward, redb) = (Onceward::new(Store::builder()), Redb::default());
        let ours = |key: &Key| onceward.for_thread()(key, &RESULT);
        let theirs = |key: &Key| redb.for_thread()(key, &RESULT);
        contend(
            criterion,
            &format!("claim and complete, {threads} threads"),
            threads,
            &[("onceward", &ours), ("redb", &theirs)],
        );
    }
}

/// Moves one unit between two of 256 accounts.
fn transfer(criterion: &mut Criterion) {
    let moves = |key: &Key| [([key[0], key[1]], -1), ([key[2], key[3]], 1)];
    let moved = |balance: Option<&[u8]>, change: i64| {
        (balance.and_then(<[u8]>::first_chunk).map_or(0, |bytes| i64::from_le_bytes(*bytes))
            + change)
            .to_le_bytes()
    };
    let (onceward, redb, fingerprint) =
        (Onceward::new(Store::builder()), Redb::default(), Fingerprint::of("request"));
    let tenant = onceward.store.tenant("bank").expect("a valid name");
    let ours = |key: &Key| {
        let Ok(Outcome::Claimed(claim)) = tenant.claim(key, fingerprint).blocking() else {
            panic!("a fresh key")
        };
        let commit = claim.complete_with(|tx| {
            for (account, change) in moves(key) {
                tx.put(
                    "accounts",
                    account,
                    moved(tx.get("accounts", account)?.as_deref(), change),
                )?;
            }
            Ok::<_, onceward::Error>(RESULT)
        });
        commit.blocking().expect("a commit");
    };
    let theirs = |key: &Key| {
        redb.transact(|table| {
            for (account, change) in moves(key) {
                let balance = moved(
                    table.get(account.as_slice())?.as_ref().map(|balance| balance.value()),
                    change,
                );
                table.insert(account.as_slice(), balance.as_slice())?;
            }
            Ok(table.insert(key.as_slice(), RESULT.as_slice())?.is_none())
        });
    };
    contend(criterion, "transfer, 64 threads", 64, &[("onceward", &ours), ("redb", &theirs)]);
}

fn replay(criterion: &mut Criterion) {
    let onceward = Onceward::new(Store::builder());
    let mut request = onceward.for_thread();
    (0..1000).for_each(|number| request(&key(number), &RESULT));
    onceward.settle();
    let mut numbers = (0..1000).cycle().map(key);
    criterion.bench_function("replay from the archive", |bencher| {
        bencher.iter(|| request(&numbers.next().expect("endless"), &RESULT))
    });
}

criterion_group!(benches, claim_and_complete, transfer, replay);
criterion_main!(benches);
