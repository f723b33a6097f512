//! Whether disk, memory and the operator's calls stay in proportion to the live data. Linux only.

mod operator;
mod traffic;

use std::alloc::System;

use clap::Parser;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[derive(Parser)]
#[command(about = "Measures what a store takes over a year, and as it grows")]
enum Args {
    /// A year of 12 requests an hour
    Light,
    /// The same with a burst each month
    Bursty,
    /// Time each of the operator's calls at this many keys, and at ten times as many
    Operator {
        #[arg(default_value_t = 50_000)]
        keys: u64,
    },
}

/// What the program has allocated and not freed. The allocator may keep more than that resident.
fn heap_megabytes() -> f64 {
    let stats = ALLOCATOR.stats();
    (stats.bytes_allocated - stats.bytes_deallocated) as f64 / 1e6
}

fn main() -> onceward::Result<()> {
    match Args::parse() {
        Args::Light => traffic::year(false),
        Args::Bursty => traffic::year(true),
        Args::Operator { keys } => operator::compare(keys),
    }
}
