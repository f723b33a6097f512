//! Measures onceward beside other stores, in interleaved runs, and writes a table and a chart.

mod chart;
mod scenarios;

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use onceward_benches::keys::{Mix, Ttls};
use onceward_benches::load::{Callers, Load, Measured, Until};
use scenarios::{Contender, Scenario};

#[derive(Parser)]
#[command(about = "Measures onceward beside Redis, SQLite, redb and fjall")]
struct Args {
    /// Only scenarios whose name contains this
    #[arg(default_value = "")]
    filter: String,
    /// Only stores whose name contains one of these
    #[arg(long)]
    store: Vec<String>,
    /// How often each pair of scenario and store is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Seconds for each measurement
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Where to write comparison.md and comparison.svg
    #[arg(long, default_value = "target/comparison")]
    out: PathBuf,
}

type Results = Vec<(Scenario, Vec<(Contender, Measured)>)>;

fn measure(scenario: &Scenario, contender: Contender, duration: Duration) -> Measured {
    let peer = contender.start(scenario.ttls);
    if let Mix::Replays(count) = scenario.mix {
        Load::new(Callers::Tasks(256), Mix::Fresh, scenario.result_bytes, Until::KeysIssued(count))
            .run(&*peer);
    }
    if scenario.archived {
        peer.settle();
    }
    // With a short TTL, the warm-up lasts until the first records have expired.
    let warm_up =
        if scenario.ttls == Ttls::Second { Duration::from_secs(2) } else { duration / 10 };
    let load =
        Load::new(scenario.callers, scenario.mix, scenario.result_bytes, Until::Elapsed(warm_up));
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
            let rival = figures.iter().find(|(other, _)| Some(*other) == contender.rival());
            let ratio = rival.map_or(String::new(), |(_, rival)| {
                format!("{:.2}", per_second / rival.per_second)
            });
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

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Args::parse();
    let wanted = |contender: &Contender| {
        args.store.is_empty() || args.store.iter().any(|name| contender.name().contains(name))
    };
    let scenarios: Vec<_> = scenarios::all()
        .into_iter()
        .filter(|scenario| scenario.name().contains(&args.filter))
        .collect();
    let mut results = Results::new();
    for (number, scenario) in (1..).zip(&scenarios) {
        let mut runs: Vec<_> = scenario
            .contenders
            .iter()
            .copied()
            .filter(wanted)
            .map(|contender| (contender, Vec::new()))
            .collect();
        for round in 1..=args.rounds {
            for (contender, runs) in &mut runs {
                let measured = measure(scenario, *contender, Duration::from_secs(args.seconds));
                eprintln!(
                    "[{number}/{}] {}, round {round}: {} {:.0}/s",
                    scenarios.len(),
                    scenario.name(),
                    contender.name(),
                    measured.per_second
                );
                runs.push(measured);
            }
        }
        results.push((
            *scenario,
            runs.into_iter()
                .map(|(contender, runs)| (contender, Measured::median(&runs)))
                .collect(),
        ));
    }
    let table = table(&results)?;
    std::fs::create_dir_all(&args.out)?;
    std::fs::write(args.out.join("comparison.md"), &table)?;
    std::fs::write(args.out.join("comparison.svg"), chart::draw(&results)?)?;
    println!("{table}");
    eprintln!("wrote comparison.md and comparison.svg in {}", args.out.display());
    Ok(())
}
