//! A guest of another process beside Redis, and a host without guests beside a plain store.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use clap::Parser;
use onceward::{Builder, Store};
use onceward_benches::keys::Mix;
use onceward_benches::load::{Callers, Load, Measured, Until};
use onceward_benches::peers::Peer;
use onceward_benches::peers::onceward::Onceward;
use onceward_benches::peers::redis::{AppendFsync, Redis};
use onceward_benches::{interleave, scratch};

#[derive(Parser)]
#[command(about = "Measures a store that several processes share")]
struct Args {
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// Host this store until the input ends
    #[arg(long, hide = true)]
    host: Option<PathBuf>,
}

fn shared() -> Builder {
    Store::builder().multi_process(true)
}

fn measure(callers: Callers, peer: &dyn Peer) -> Measured {
    let warm_up = Load::new(callers, Mix::Fresh, 256, Until::Elapsed(Duration::from_millis(200)));
    warm_up.run(peer);
    Load { until: Until::Elapsed(Duration::from_secs(1)), ..warm_up }.run(peer)
}

fn as_guest(callers: Callers, directory: &Path) -> Measured {
    let mut command = Command::new(std::env::current_exe().expect("this program"));
    command.arg("--host").arg(directory).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut host = command.spawn().expect("a process");
    BufReader::new(host.stdout.take().expect("piped")).lines().next();
    let guest = Onceward::on(shared().open(directory).expect("a store"));
    let measured = measure(callers, &guest);
    assert!(guest.store.stats().blocking().expect("stats").is_guest);
    drop(guest);
    host.wait().expect("the host ends");
    measured
}

fn main() {
    let args = Args::parse();
    if let Some(directory) = args.host {
        let _store = shared().open(directory).expect("a store");
        println!("open");
        return std::io::stdin().lines().for_each(drop);
    }
    for callers in [Callers::Threads(1), Callers::Tasks(64), Callers::Tasks(1024)] {
        println!("| {callers} | requests/s | × Redis | p50 ms | p99 ms |");
        interleave(
            args.rounds,
            &[
                ("a guest", &|| as_guest(callers, scratch().path())),
                ("a host without guests", &|| measure(callers, &Onceward::new(shared()))),
                ("without the option", &|| measure(callers, &Onceward::new(Store::builder()))),
                ("Redis", &|| measure(callers, &Redis::start(AppendFsync::Always))),
            ],
        );
    }
}
