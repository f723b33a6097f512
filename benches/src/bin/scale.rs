//! How rate, memory, disk and time to open behave as a store grows and churns. Linux only.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clap::Parser;
use onceward::{Fingerprint, Outcome, Record, Store};
use onceward_benches::keys::{Keys, Mix, key};
use onceward_benches::load::{Callers, Load, Measured, Until};
use onceward_benches::megabytes;
use onceward_benches::peers::onceward::Onceward;

/// A key, a fingerprint and a result.
const PAYLOAD_BYTES: u64 = 36 + 32 + 256;

#[derive(Parser)]
#[command(about = "Measures onceward as it grows and churns")]
enum Args {
    /// Fill a store, kill the process under load, and open the store again
    Grow {
        #[arg(long, default_value_t = 10)]
        millions: u64,
        /// Keep the store in this directory
        #[arg(long)]
        keep: Option<PathBuf>,
    },
    /// Run steady load through several TTL periods, one key in 100 of it long-lived
    Churn {
        /// The length of a period
        #[arg(long, default_value_t = 5)]
        seconds: u64,
        /// The same load with a TTL that never ends, to compare latency
        #[arg(long)]
        no_expiry: bool,
    },
    /// Open a store that `grow` has kept, and add keys to it in turns with a store of a million
    Open { directory: PathBuf },
    /// Spread a million keys over this many tenants, and report memory
    Tenants { tenants: u64 },
    /// Report the disk space of a lone caller, of 3 million keys, and of those once 99 in 100 have expired
    Disk,
    /// Purge 750,000 keys of one tenant, and report another tenant's latency meanwhile
    Purge,
    /// Erase a key in each file of a store of a million, and report the latency while they are copied
    Copy,
    /// Print the rate of fresh claims, to compare builds with and without the feature `telemetry`
    Rate,
    /// The process that `grow` kills
    #[command(hide = true)]
    Fill { directory: PathBuf, millions: u64 },
}

fn report(label: &str, measured: Measured, store: &Store) {
    let stats = store.stats().blocking().expect("stats");
    let ratio = stats.disk_bytes as f64 / (stats.usage.keys * PAYLOAD_BYTES) as f64;
    println!(
        "{label}: {} keys, {:.0} requests/s, p99 {:.2} ms, memory {:.0} MB (peak {:.0}), disk {} MB ({ratio:.2} × payload)",
        stats.usage.keys,
        measured.per_second,
        measured.latency_ms[1],
        megabytes("VmRSS:"),
        megabytes("VmHWM:"),
        stats.disk_bytes / 1_000_000,
    );
}

fn fill(directory: &Path, millions: u64) {
    let peer = Onceward::on(Store::open(directory).expect("a store"));
    let load = Load::new(Callers::Tasks(1024), Mix::Fresh, 256, Until::KeysIssued(0));
    for million in 1..=millions {
        let measured =
            Load { until: Until::KeysIssued(million * 1_000_000), ..load.clone() }.run(&peer);
        report(&format!("million {million}"), measured, &peer.store);
    }
    Load { until: Until::Elapsed(Duration::from_secs(60)), ..load }.run(&peer);
}

fn grow(directory: &Path, millions: u64) {
    let mut command = Command::new(std::env::current_exe().expect("the program's path"));
    let mut child = command
        .arg("fill")
        .arg(directory)
        .arg(millions.to_string())
        .stdout(Stdio::piped())
        .spawn()
        .expect("a child");
    let lines = BufReader::new(child.stdout.take().expect("piped")).lines();
    lines.map_while(Result::ok).take(millions as usize).for_each(|line| println!("{line}"));
    std::thread::sleep(Duration::from_millis(300));
    child.kill().and_then(|()| child.wait()).expect("a kill");
    open(directory);
}

fn open(directory: &Path) {
    let began = Instant::now();
    let store = Store::open(directory).expect("a store");
    let outcome = store
        .tenant("bench")
        .and_then(|tenant| tenant.claim(key(0), Fingerprint::of("request")).blocking());
    assert!(matches!(outcome, Ok(Outcome::Completed(_))));
    println!("serving in {:.2?}, memory {:.0} MB", began.elapsed(), megabytes("VmRSS:"));
    beside_a_million(&Onceward::on(store));
}

/// The machine's speed drifts while a store grows, so sizes are compared in turns.
fn beside_a_million(large: &Onceward) {
    let add = |peer: &Onceward, count| {
        let first = fastrand::u64(1 << 40..1 << 60);
        let load =
            Load::new(Callers::Tasks(1024), Mix::Fresh, 256, Until::KeysIssued(first + count));
        Load { keys: Keys::new(Mix::Fresh, first).into(), ..load }.run(peer)
    };
    let small = Onceward::new(Store::builder());
    add(&small, 500_000);
    onceward_benches::interleave(
        9,
        &[
            ("the grown store", &|| add(large, 125_000)),
            ("about a million keys", &|| add(&small, 125_000)),
        ],
    );
}

fn churn(period: Duration, expires: bool) {
    let year = Duration::from_secs(365 * 86_400);
    let mut peer = Onceward::new(Store::builder().ttl(if expires { period } else { year }));
    peer.rare_ttl = Some(year);
    let load = Load::new(Callers::Paced(10_000), Mix::Fresh, 256, Until::Elapsed(period));
    (1..=7).for_each(|number| report(&format!("period {number}"), load.run(&peer), &peer.store));
}

fn tenants(tenants: u64) {
    let store = Onceward::new(Store::builder());
    let expires_at = std::time::SystemTime::now() + Duration::from_secs(3600);
    let record = |number| {
        Record::completed(
            &format!("tenant-{}", number % tenants),
            key(number),
            [0; 256],
            expires_at,
        )
        .expect("a record")
    };
    for thousand in 0..1000 {
        store
            .store
            .import((thousand * 1000..(thousand + 1) * 1000).map(record))
            .blocking()
            .expect("an import");
    }
    println!("a million keys of {tenants} tenants: memory {:.0} MB", megabytes("VmRSS:"));
}

fn disk() {
    let settled = |label, measured, peer: &Onceward| {
        std::thread::sleep(Duration::from_secs(20));
        report(label, measured, &peer.store);
    };
    let load = |callers, keys| Load::new(callers, Mix::Fresh, 256, Until::KeysIssued(keys));
    let lone = Onceward::new(Store::builder());
    settled("a lone caller", load(Callers::Threads(1), 60_000).run(&lone), &lone);
    let clock = onceward::ManualClock::new();
    let mut peer = Onceward::new(Store::builder().clock(clock.clone()));
    peer.rare_ttl = Some(Duration::from_secs(365 * 86_400));
    let measured = load(Callers::Tasks(1024), 3_000_000).run(&peer);
    settled("3 million keys", measured, &peer);
    clock.advance(Duration::from_secs(86_400));
    settled("after expiry", measured, &peer);
}

fn purge() {
    let purged = Onceward::new(Store::builder());
    Load::new(Callers::Tasks(1024), Mix::Fresh, 256, Until::KeysIssued(750_000)).run(&purged);
    let mut other = purged.clone();
    other.tenant = purged.store.tenant("other").expect("a valid name");
    let load =
        Load::new(Callers::Paced(2000), Mix::Fresh, 256, Until::Elapsed(Duration::from_secs(1)));
    let before: Vec<_> = (0..5).map(|_| load.run(&other)).collect();
    let (began, purge) =
        (Instant::now(), std::thread::spawn(move || purged.tenant.purge().blocking()));
    let during: Vec<_> =
        std::iter::from_fn(|| (!purge.is_finished()).then(|| load.run(&other))).collect();
    let [before, during] = [before, during].map(|runs| Measured::median(&runs).latency_ms[1]);
    println!(
        "purged in {:.0?}; p99 {before:.2} ms before and {during:.2} ms meanwhile",
        began.elapsed()
    );
}

fn copy() {
    let clock = onceward::ManualClock::new();
    let erased = Onceward::new(Store::builder().clock(clock.clone()));
    Load::new(Callers::Tasks(1024), Mix::Fresh, 256, Until::KeysIssued(1_000_000)).run(&erased);
    let mut other = erased.clone();
    other.tenant = erased.store.tenant("other").expect("a valid name");
    let erase = |number| assert!(erased.tenant.erase(key(number)).blocking().expect("a store"));
    let is_erasing = || erased.store.stats().blocking().expect("stats").pending_erasures > 0;

    let began = Instant::now();
    erase(0);
    while is_erasing() {
        std::thread::sleep(Duration::from_millis(100));
    }
    println!("a lone result left a file of 128 MiB in {:.0?}", began.elapsed());
    for (round, callers) in (1..).zip([Callers::Paced(2000), Callers::Tasks(64)]) {
        let mut load = Load::new(callers, Mix::Fresh, 256, Until::Elapsed(Duration::from_secs(1)));
        load.keys = Keys::new(Mix::Fresh, round << 40).into();
        let mut without: Vec<_> = (0..5).map(|_| load.run(&other)).collect();
        (0..10).for_each(|tenth| erase(tenth * 100_000 + round));
        load.run(&other);
        load.run(&other);
        clock.advance(Duration::from_secs(60));
        let during: Vec<_> =
            std::iter::from_fn(|| is_erasing().then(|| load.run(&other))).collect();
        without.extend((0..5).map(|_| load.run(&other)));
        for (label, runs) in [("without copying", without), ("while copying", during)] {
            let Measured { per_second, latency_ms: [_, p99, _] } = Measured::median(&runs);
            println!(
                "{callers}, {label}, {} s: {per_second:.0} requests/s, p99 {p99:.2} ms",
                runs.len()
            );
        }
    }
}

fn rate() {
    #[cfg(feature = "telemetry")]
    {
        let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder();
        recorder.expect("the first recorder");
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    }
    let rates = [Callers::Threads(64), Callers::Tasks(1024)].map(|callers| {
        let load = Load::new(callers, Mix::Fresh, 256, Until::Elapsed(Duration::from_secs(2)));
        format!("{callers}: {:.0}", load.run(&Onceward::new(Store::builder())).per_second)
    });
    println!("{}", rates.join(", "));
}

fn main() {
    match Args::parse() {
        Args::Grow { millions, keep: Some(directory) } => grow(&directory, millions),
        Args::Grow { millions, keep: None } => grow(onceward_benches::scratch().path(), millions),
        Args::Churn { seconds, no_expiry } => churn(Duration::from_secs(seconds), !no_expiry),
        Args::Tenants { tenants: count } => tenants(count.max(1)),
        Args::Open { directory } => open(&directory),
        Args::Disk => disk(),
        Args::Purge => purge(),
        Args::Copy => copy(),
        Args::Rate => rate(),
        Args::Fill { directory, millions } => fill(&directory, millions),
    }
}
