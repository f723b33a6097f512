//! The work that the store does by itself: erasing, copying, rewriting the catalog, and recovering.

use onceward::{Error, ErrorKind, Result, Store, internal};
use onceward_engine::Task;

use super::{Bench, HOUR, SECRET};
use crate::damage::finish;
use crate::disk::SimDisk;
use crate::{claimed, fingerprint};

impl Bench {
    /// A disk on which `fill` has run, and whose store was then killed.
    fn killed_after(&self, fill: impl Fn(&Store) -> Result<Vec<onceward::Claim>>) -> SimDisk {
        let disk = self.filled_disk();
        let store = self.open(&disk).expect("a healthy disk");
        let _open_claims = fill(&store).expect("a healthy disk");
        disk.fork()
    }

    /// Cuts off an opening and a sweep, which must change no answer. `is_done` must hold after one
    /// that is whole, and after another on whatever is left.
    fn cut_off_sweep(
        &self,
        name: &str,
        disk: &SimDisk,
        is_done: fn(&SimDisk, &Store) -> bool,
    ) -> u64 {
        let expected = self.read(disk).expect("a healthy disk");
        let sweep = |disk: &SimDisk| {
            let store = self.open(disk)?;
            let swept = finish(&store, store.sweep());
            let has_filled_up = swept.as_ref().is_err_and(|it| it.kind() == ErrorKind::StorageFull);
            assert!(!has_filled_up, "a full disk stopped the store");
            swept?;
            let not_done = || Error::new(ErrorKind::StorageFull, "it was left for later");
            is_done(disk, &store).then_some(()).ok_or_else(not_done)
        };
        self.cut_off(name, disk, sweep, |disk, _| {
            self.open(&disk.fork()).expect("it opens with the space that it has");
            assert_eq!(self.read(disk).expect("it opens"), expected);
            let disk = disk.fork();
            disk.set_free_bytes(None);
            sweep(&disk).expect("it can be finished");
        })
    }
}

fn checkpoint(store: &Store) -> Result<()> {
    [Task::Deferred, Task::Flush, Task::Checkpoint]
        .into_iter()
        .try_for_each(|it| internal::engine(store)?.run(it))
}

fn bytes_in(disk: &SimDisk, prefix: &str) -> usize {
    let names = disk.names().into_iter().filter(|name| name.starts_with(prefix));
    let sectors =
        |name: String| disk.contents(&name).chunks(4096).filter(|it| **it != [0; 4096]).count();
    names.map(sectors).sum::<usize>() * 4096
}

/// Results in the archive and in the ring, and a request that two attempts have stored, are erased.
pub fn erasure() -> u64 {
    const ERASED: &[u8] = b"a cardholder's name";
    let bench = Bench::new();
    let disk = bench.killed_after(|store| {
        let tenant = store.tenant("kept")?;
        let claim = |key| tenant.claim(key, fingerprint());
        // Their TTL gives these two a file of their own, which nothing but the erasure has copied.
        for (key, result) in [("archived", ERASED), ("neighbour", &[7; 8000])] {
            finish(store, claimed(finish(store, claim(key).ttl(1000 * HOUR))).complete(result))?;
        }
        for _attempt in 0..2 {
            drop(finish(store, claim("in doubt").store_request(ERASED))?);
            checkpoint(store)?;
        }
        finish(store, claimed(finish(store, claim("recent"))).complete(ERASED))?;
        for key in ["archived", "in doubt", "recent"] {
            assert!(finish(store, tenant.erase(key))?);
        }
        Ok(Vec::new())
    });
    assert!(disk.has_in_records(ERASED));
    bench.cut_off_sweep("an erasure", &disk, |disk, store| {
        let is_done = store.stats().blocking().is_ok_and(|stats| stats.pending_erasures == 0);
        assert!(!is_done || !disk.has_in_records(ERASED) && disk.has_in_records(SECRET));
        is_done
    })
}

/// Keys in doubt that were tried again and again share their files with a few that were not.
pub fn copying() -> u64 {
    let bench = Bench::new();
    let disk = bench.killed_after(|store| {
        let tenant = store.tenant("kept")?;
        for round in 0..12 {
            drop(finish(store, tenant.claim("retried", fingerprint()).store_request([7; 11_000]))?);
            drop(finish(store, tenant.claim(format!("left {round}"), fingerprint()))?);
            checkpoint(store)?;
        }
        Ok(Vec::new())
    });
    assert!(bytes_in(&disk, "results-") > 160 << 10);
    bench.cut_off_sweep("copying", &disk, |disk, _| bytes_in(disk, "results-") < 100 << 10)
}

/// Large claims have been through the catalog, and have left it mostly free pages.
pub fn catalog_rewrite() -> u64 {
    let bench = Bench::new();
    let disk = bench.killed_after(|store| {
        let tenant = store.tenant("kept")?;
        let claim = |key: u8| tenant.claim([key], fingerprint()).store_request([7; 10_000]);
        let claims: Vec<_> = (0..24).map(|key| claimed(finish(store, claim(key)))).collect();
        checkpoint(store)?;
        claims.into_iter().try_for_each(|claim| finish(store, claim.complete("done")))?;
        checkpoint(store).and(Ok(Vec::new()))
    });
    assert!(bytes_in(&disk, "catalog") > 256 << 10);
    bench.cut_off_sweep("a rewrite", &disk, |disk, _| bytes_in(disk, "catalog") < 160 << 10)
}

/// The catalog holds open claims that are larger than the reserve, and the ring holds rows for
/// pages all over a table.
pub fn recovery() -> u64 {
    let bench = Bench::new();
    let disk = bench.killed_after(|store| {
        let tenant = store.tenant("kept")?;
        let write = |key: u32, rows: Vec<u32>| {
            let write = tenant.claim(key.to_be_bytes(), fingerprint()).atomically(move |tx| {
                rows.iter().try_for_each(|row| tx.put("accounts", row.to_be_bytes(), [7; 400]))?;
                Ok::<_, Error>("written")
            });
            finish(store, write).map(drop)
        };
        (0..2).try_for_each(|key| {
            write(key, (key * 100..key * 100 + 100).map(|it| it * 2).collect())
        })?;
        let claim = |key: u8| tenant.claim([key], fingerprint()).store_request([7; 30_000]);
        let claims = (0..24).map(|key| claimed(finish(store, claim(key)))).collect();
        checkpoint(store)?;
        write(2, (0..20).map(|row| row * 20 + 1).collect()).and(Ok(claims))
    });
    bench.cut_off_sweep("a recovery", &disk, |_, store| {
        store.stats().blocking().is_ok_and(|stats| stats.usage.open_claims == 0)
    })
}
