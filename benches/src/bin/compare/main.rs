//! Measures onceward beside other stores, in interleaved runs, and writes tables and charts.

mod bars;
mod curves;
mod scenarios;

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use onceward_benches::keys::{Mix, Ttls};
use onceward_benches::load::{Callers, Load, Measured, Until};
use scenarios::{Contender, Scenario};

#[derive(Parser)]
#[command(about = "Measures onceward beside Redis, RocksDB, SQLite, redb and fjall")]
struct Args {
    /// Only scenarios whose name contains this
    #[arg(default_value = "")]
    filter: String,
    /// Which parts to run
    #[arg(long, default_values = ["workloads", "sweep"])]
    part: Vec<Part>,
    /// Only stores whose name contains one of these
    #[arg(long)]
    store: Vec<String>,
    /// How often each pair of scenario and store is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Seconds for each measurement, 0.1 or more
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// Where to write the tables and charts
    #[arg(long, default_value = "target/comparison")]
    out: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Many kinds of load, written to comparison.md and comparison.svg
    Workloads,
    /// From 1 to 1,024 callers on fresh and on hot keys, written to sweep.md and sweep.svg
    Sweep,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| *seconds >= 0.1);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a number, 0.1 or more")
}

type Results = [(Scenario, Vec<(Contender, Measured)>)];

fn measure(scenario: &Scenario, contender: Contender, duration: Duration) -> Measured {
    let peer = contender.start(scenario.ttls);
    if let Mix::Replays(count) = scenario.mix {
        let callers = contender.callers(Callers::Tasks(256));
        Load::new(callers, Mix::Fresh, scenario.result_bytes, Until::KeysIssued(count)).run(&*peer);
    }
    if scenario.archived {
        peer.settle();
    }
    // With a short TTL, the warm-up lasts until the first records have expired.
    let warm_up =
        if scenario.ttls == Ttls::Second { Duration::from_secs(2) } else { duration / 10 };
    let callers = contender.callers(scenario.callers);
    let load = Load::new(callers, scenario.mix, scenario.result_bytes, Until::Elapsed(warm_up));
    load.run(&*peer);
    Load { until: Until::Elapsed(duration), ..load }.run(&*peer)
}

fn table(results: &Results) -> Result<String, std::fmt::Error> {
    let mut table = String::from(
        "| workload | store | requests/s | × Redis | p50 ms | p99 ms | p99.9 ms |\n|---|---|--:|--:|--:|--:|--:|\n",
    );
    for (scenario, figures) in results {
        for (index, (contender, Measured { per_second, latency_ms: [p50, p99, p999] })) in
            figures.iter().enumerate()
        {
            let rival = contender.rival().and_then(|rival| rival.among(figures));
            let ratio = rival
                .map_or(String::new(), |rival| format!("{:.2}", per_second / rival.per_second));
            let name = if index == 0 { scenario.name() } else { String::new() };
            writeln!(
                table,
                "| {name} | {} | {per_second:.0} | {ratio} | {p50:.3} | {p99:.3} | {p999:.3} |",
                contender.name()
            )?;
        }
    }
    Ok(table)
}

/// Measures the stores of one scenario in turn, round after round, and takes the medians.
fn interleave(scenario: &Scenario, args: &Args) -> Vec<(Contender, Measured)> {
    let chosen = scenario.contenders.iter().filter(|contender| {
        let is_named = |name: &String| contender.name().contains(name);
        contender.is_built() && (args.store.is_empty() || args.store.iter().any(is_named))
    });
    let mut runs: Vec<_> = chosen.map(|contender| (*contender, Vec::new())).collect();
    for round in 1..=args.rounds {
        for (contender, runs) in &mut runs {
            let measured = measure(scenario, *contender, args.seconds);
            let (name, store) = (scenario.name(), contender.name());
            eprintln!("{name}, round {round}: {store} {:.0}/s", measured.per_second);
            runs.push(measured);
        }
    }
    runs.into_iter().map(|(contender, runs)| (contender, Measured::median(&runs))).collect()
}

/// What a lone caller gains when only its claim waits for a sync.
fn lone_caller_gain(results: &Results) -> Option<f64> {
    let (_, figures) = results.iter().find(|(scenario, _)| {
        scenario.mix == Mix::Fresh && scenario.callers == Callers::Threads(1)
    })?;
    let rate = |contender: Contender| Some(contender.among(figures)?.per_second);
    Some(rate(Contender::ClaimsSynced)? / rate(Contender::Synced)?)
}

fn run(part: Part, args: &Args) -> Result<(), Box<dyn Error>> {
    let (name, scenarios, draw): (_, _, fn(&Results) -> _) = match part {
        Part::Workloads => ("comparison", scenarios::workloads(), bars::draw),
        Part::Sweep => ("sweep", scenarios::sweep(), curves::draw),
    };
    let results: Vec<_> = scenarios
        .into_iter()
        .filter(|scenario| scenario.name().contains(&args.filter))
        .map(|scenario| (scenario, interleave(&scenario, args)))
        .collect();
    if results.is_empty() {
        return Ok(());
    }
    let mut report = table(&results)?;
    if let Some(gain) = lone_caller_gain(&results) {
        writeln!(
            report,
            "\nWith a lone caller, `ClaimsSynced` has {gain:.2} times the rate of `Synced`."
        )?;
    }
    println!("{report}");
    std::fs::create_dir_all(&args.out)?;
    std::fs::write(args.out.join(format!("{name}.md")), report)?;
    std::fs::write(args.out.join(format!("{name}.svg")), draw(&results)?)?;
    eprintln!("wrote {name}.md and {name}.svg in {}", args.out.display());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    if !Contender::RocksDb.is_built() {
        eprintln!(
            "RocksDB is left out. `cargo compare-all` has it, and needs librocksdb-dev and libclang-dev."
        );
    }
    args.part.iter().try_for_each(|part| run(*part, &args))
}
