//! Runs the crash simulator.

use std::time::Instant;

use clap::Parser;
use onceward_testkit::disk::Fault;
use onceward_testkit::sim::{Faults, Report, run_seed};
use onceward_testkit::{actions, damage, processes, stack};

#[derive(Parser)]
#[command(about = "Runs onceward on a simulated disk, and checks it against a model")]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Steps in each seed's run
    #[arg(long, default_value_t = 1000)]
    steps: usize,
    /// Go on to further seeds until there have been this many power cuts
    #[arg(long, default_value_t = 0)]
    power_cuts: u64,
    /// Run every seed with `Durability::ClaimsSynced`
    #[arg(long, group = "mode")]
    claims_synced: bool,
    /// Inject no faults
    #[arg(long, group = "mode")]
    no_faults: bool,
    /// Stop the process at this I/O operation, and inject nothing else
    #[arg(long, group = "mode")]
    halt_at: Option<u64>,
    /// Fail this I/O operation, and inject nothing else
    #[arg(long, group = "mode")]
    fail_at: Option<u64>,
    /// Stop at, and then fail, each I/O operation of the seed's workload in turn
    #[arg(long, group = "mode")]
    every_operation: bool,
    /// Flip this many bits in closed stores, one at a time
    #[arg(long, group = "mode")]
    bit_flips: Option<u64>,
    /// Run a whole service, through the HTTP layer or `run`, on this many seeds
    #[arg(long, group = "mode")]
    services: Option<u64>,
    /// Cut a migration and each operator's action off at every I/O operation
    #[arg(long, group = "mode")]
    actions: bool,
    /// Close, kill and stop real processes that share a store, until it has changed hosts this often
    #[arg(long, group = "mode")]
    host_changes: Option<u64>,
    /// Be one of those processes
    #[arg(long, group = "mode", hide = true)]
    member_of: Option<std::path::PathBuf>,
}

fn main() {
    let (args, began) = (Args::parse(), Instant::now());
    if let Some(flips) = args.bit_flips {
        println!("{:?} in {:.1?}", damage::flip_bits(args.seed, flips), began.elapsed());
        return;
    }
    if let Some(directory) = args.member_of {
        return processes::member::run(&directory);
    }
    if let Some(changes) = args.host_changes {
        let counts = processes::run(args.seed, changes);
        println!(
            "{changes} changes of host in {:.1?}, no guarantee broken: {counts:?}",
            began.elapsed()
        );
        return;
    }
    if args.actions {
        for (name, run) in actions::ALL {
            println!("{name}: {} runs, no guarantee broken", run());
        }
        return;
    }
    if let Some(seeds) = args.services {
        let mut total = stack::Counts::default();
        (args.seed..args.seed + seeds).for_each(|seed| total += stack::run_seed(seed));
        println!("{seeds} runs in {:.1?}, no guarantee broken: {total:?}", began.elapsed());
        return;
    }
    let faults = match (args.halt_at, args.fail_at) {
        (Some(operation), _) => Faults::At(operation, Fault::Halt),
        (_, Some(operation)) => Faults::At(operation, Fault::Fail),
        _ if args.no_faults || args.every_operation => Faults::None,
        _ if args.claims_synced => Faults::RandomWithClaimsSynced,
        _ => Faults::Random,
    };
    let (mut total, mut runs): (Report, u64) = (run_seed(args.seed, args.steps, faults), 1);
    if args.every_operation {
        println!("the workload: {total:?}");
        for operation in 0..total.io_operations {
            for fault in [Fault::Halt, Fault::Fail] {
                total += run_seed(args.seed, args.steps, Faults::At(operation, fault));
                runs += 1;
            }
        }
    }
    while total.power_cuts < args.power_cuts {
        total += run_seed(args.seed + runs, args.steps, faults);
        runs += 1;
    }
    println!("{runs} runs in {:.1?}, no guarantee broken: {total:?}", began.elapsed());
}
