//! Drives a store with many callers, and measures it.
#![allow(missing_docs)]

pub mod keys;
pub mod load;
pub mod peers;

use load::Measured;

/// A directory on the disk of the build, which the system's temporary directory may not be.
pub fn scratch() -> tempfile::TempDir {
    let program = std::env::current_exe().expect("the program's path");
    tempfile::TempDir::new_in(program.parent().expect("its directory"))
        .expect("a scratch directory")
}

/// A field of `/proc/self/status`, such as `VmRSS:`.
pub fn megabytes(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("Linux");
    let kilobytes = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<f64>().ok());
    kilobytes.expect("a known field") * 1024.0 / 1e6
}

/// Measures each in turn, round after round, and prints the medians as ratios to the last one's.
pub fn interleave(rounds: usize, contenders: &[(&str, &dyn Fn() -> Measured)]) {
    let mut runs = vec![Vec::new(); contenders.len()];
    for round in 1..=rounds {
        for ((name, measure), runs) in contenders.iter().zip(&mut runs) {
            let measured = measure();
            eprintln!("round {round}: {name} {:.0}/s", measured.per_second);
            runs.push(measured);
        }
    }
    let medians: Vec<_> = runs.iter().map(|runs| Measured::median(runs)).collect();
    for ((name, _), Measured { per_second, latency_ms: [p50, p99, _] }) in
        contenders.iter().zip(&medians)
    {
        let ratio = per_second / medians[medians.len() - 1].per_second;
        println!("| {name} | {per_second:.0} | {ratio:.2} | {p50:.2} | {p99:.2} |");
    }
}
