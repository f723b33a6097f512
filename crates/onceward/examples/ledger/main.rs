//! Retried transfers between accounts, each applied exactly once. Kill it and run it again.
//!
//!     cargo run --release --example ledger -- --data DIR

mod bank;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clap::Parser;
use onceward::{Result, Store};

const WORKERS: usize = 16;
/// How often each transfer is sent, as by an impatient client.
const COPIES: u64 = 3;

#[derive(Parser)]
struct Args {
    /// The store's directory. Without it, the store is in memory
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The number of the first transfer
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// How many transfers to make
    #[arg(long, default_value_t = 10_000)]
    transfers: u64,
    /// Print the number of each transfer once it is acknowledged
    #[arg(long)]
    verbose: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let store = args.data.as_ref().map_or_else(Store::in_memory, |directory| {
        Store::builder().admin_socket(true).open(directory)
    })?;
    let bank = store.tenant("bank")?;
    let (sent, made) = (AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        while let offset = sent.fetch_add(1, Relaxed) / COPIES
            && offset < args.transfers
        {
            made.fetch_add(bank::transfer(&bank, args.first + offset)?.into(), Relaxed);
            if args.verbose {
                println!("{}", args.first + offset);
            }
        }
        Ok::<_, onceward::Error>(())
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("workers do not panic"))
    })?;
    let (made, total) = (made.into_inner(), bank::balances(&bank)?.iter().sum::<i64>());
    println!("made={made} replayed={} total={total}", args.transfers * COPIES - made);
    Ok(())
}
