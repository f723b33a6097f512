//! Which records share a file.
//!
//! A window is a range of expiry times. Its width is a power of two near an eighth of the time
//! that its records have left, so their bytes outlive them by about that much at most.

use std::collections::BTreeSet;

use onceward_core::Timestamp;

/// About a second.
const WIDTH_MICROS_MIN: u64 = 1 << 20;
/// Each window costs its checkpoint a sync. A window with an eighth of the checkpoint's bytes is
/// always worth that; the others are widened until there are at most this many.
const SMALL_WINDOWS_MAX: usize = 12;

pub(super) fn window_end(expires_at: Timestamp, now: Timestamp, widenings: u32) -> Timestamp {
    let width = (expires_at.since(now).as_micros() / 6).max(WIDTH_MICROS_MIN);
    let width = 1 << (width.ilog2() + widenings).min(63);
    Timestamp::from_micros(expires_at.as_micros().div_ceil(width).saturating_mul(width))
}

/// Splits records that are sorted by expiry into runs, and gives each the end of its window.
/// `describe` gives a record's expiry and size.
pub(super) fn split<T>(
    records: &[T],
    now: Timestamp,
    describe: impl Fn(&T) -> (Timestamp, usize),
) -> Vec<(Timestamp, &[T])> {
    let bytes = |run: &[T]| run.iter().map(|record| describe(record).1).sum::<usize>();
    let (total_bytes, mut rest, mut runs) = (bytes(records), records, Vec::new());
    while let Some(first) = rest.first() {
        let end = window_end(describe(first).0, now, 0);
        let run;
        (run, rest) = rest.split_at(rest.partition_point(|record| describe(record).0 <= end));
        runs.push((end, run, bytes(run) * 8 < total_bytes));
    }
    for widenings in 1.. {
        let small_windows: BTreeSet<_> = runs.iter().filter(|run| run.2).map(|run| run.0).collect();
        if small_windows.len() <= SMALL_WINDOWS_MAX {
            break;
        }
        for (end, run, _) in runs.iter_mut().filter(|run| run.2) {
            *end = window_end(describe(&run[run.len() - 1]).0, now, widenings);
        }
    }
    runs.into_iter().map(|(end, run, _)| (end, run)).collect()
}

#[test]
fn windows_are_few_and_end_after_their_records() {
    let (now, second) = (Timestamp::from_micros(1_800_000_000_000_000), 1e6);
    let after = |seconds: f64| now + onceward_core::Span::from_micros((seconds * second) as u64);
    let spread = (0..1000).map(|step| after(60.0 * 43_200f64.powf(f64::from(step) / 1000.0)));
    let mut expiries: Vec<_> = spread.chain([after(86_400.0); 1000]).collect();
    expiries.sort();
    let runs = split(&expiries, now, |&expiry| (expiry, 1));
    assert_eq!(runs.iter().flat_map(|run| run.1).copied().collect::<Vec<_>>(), expiries);
    assert!(runs.iter().all(|(end, run)| run.iter().all(|expiry| expiry <= end)));
    assert!(runs.iter().map(|run| run.0).collect::<BTreeSet<_>>().len() <= SMALL_WINDOWS_MAX + 1);
    assert!(runs.iter().any(|(end, run)| run.len() >= 1000 && *end <= after(86_400.0 * 7.0 / 6.0)));
}
