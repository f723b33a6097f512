//! `bench`: synced claims on the user's own disk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use onceward::{Fingerprint, Outcome, Store};
use serde_json::json;

use crate::failure::{Exit, Failure, Result};
use crate::terminal::{Fields, Progress, Terminal, note};

const BLOCK: [u8; 4096] = [1; 4096];
const BLOCKS: u64 = 1024;
const RESULT: [u8; 256] = [1; 256];

pub(super) fn bench(dir: &Path, seconds: u8, terminal: &Terminal) -> Result<()> {
    let cannot = |error| Failure::of_file("write in", dir, error);
    let scratch =
        tempfile::Builder::new().prefix("onceward-bench").tempdir_in(dir).map_err(cannot)?;
    let (duration, progress) = (Duration::from_secs(seconds.into()), Progress::new("measuring"));
    progress.set(0, 4);

    // Over blocks that were written before, as the journal's are.
    let file = File::create(scratch.path().join("blocks")).map_err(cannot)?;
    let write = |block: u64| file.write_all_at(&BLOCK, block % BLOCKS * BLOCK.len() as u64);
    (0..BLOCKS).try_for_each(write).and_then(|()| file.sync_all()).map_err(cannot)?;
    let mut rows = vec![measure("disk: two writes and syncs", 1, duration, &|_, request| {
        (0..2)
            .try_for_each(|half| write(2 * request + half).and_then(|()| file.sync_data()))
            .map_err(cannot)
    })?];

    let tenant = Store::open(scratch.path().join("store"))?.tenant("bench")?;
    let fingerprint = Fingerprint::of("request");
    for callers in [1, 8, 64] {
        progress.0.inc(1);
        rows.push(measure(
            "claim and complete",
            callers,
            duration,
            &|caller, request| match tenant
                .claim(format!("{callers:02}-{caller:02}-{request:030}"), fingerprint)
                .blocking()?
            {
                Outcome::Claimed(claim) => Ok(claim.complete(RESULT).blocking()?),
                other => {
                    Err(Exit::Failed.because(format!("a new key was answered with {other:?}")))
                }
            },
        )?);
    }
    drop(progress);
    terminal.show_all(rows)?;
    if !terminal.json {
        note(
            "A request takes two syncs, so the first row is the most that one caller can reach. Callers share syncs.",
        );
    }
    Ok(())
}

fn measure(
    what: &str,
    callers: u32,
    duration: Duration,
    request: &(dyn Fn(u32, u64) -> Result<()> + Sync),
) -> Result<Fields> {
    let began = Instant::now();
    let call = |caller| {
        let mut latencies = Vec::new();
        while latencies.is_empty() || began.elapsed() < duration {
            let sent = Instant::now();
            request(caller, latencies.len() as u64)?;
            latencies.push(sent.elapsed());
        }
        Ok(latencies)
    };
    let each: Result<Vec<_>> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..callers).map(|caller| scope.spawn(move || call(caller))).collect();
        let panicked = |_| Err(Exit::Failed.because("a caller failed"));
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect()
    });
    let (elapsed, mut latencies) = (began.elapsed(), each?.concat());
    latencies.sort_unstable();
    let milliseconds = |per_mille: usize| {
        json!(latencies[latencies.len() * per_mille / 1000].as_micros() as f64 / 1e3)
    };
    Ok(vec![
        ("work", json!(what)),
        ("callers", json!(callers)),
        ("requests_per_second", json!((latencies.len() as f64 / elapsed.as_secs_f64()) as u64)),
        ("p50_ms", milliseconds(500)),
        ("p99_ms", milliseconds(990)),
        ("p999_ms", milliseconds(999)),
    ])
}
