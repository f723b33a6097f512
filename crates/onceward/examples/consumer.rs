//! Handles an at-least-once stream of JSON Lines, each event once, with several workers.
//!
//!     cargo run --release --example consumer                       # a built-in sample
//!     cargo run --release --example consumer -- --data DIR FILE

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use clap::Parser;
use onceward::{RunError, Store};
use serde::Deserialize;
use serde_json::Value;

const WORKERS: usize = 64;
const LINE_BYTES_MAX: u64 = 16 << 20;
const SAMPLE: &str = r#"{"tenant":"shop","id":"order-1","body":{"amount":10}}
{"tenant":"shop","id":"order-1","body":{"amount":10}}
{"tenant":"shop","id":"order-1","body":{"amount":99}}"#;

#[derive(Parser)]
struct Args {
    /// The store's directory
    #[arg(long, value_name = "DIR", requires = "file")]
    data: Option<PathBuf>,
    /// Lines of {"tenant":…,"id":…,"body":…}
    #[arg(requires = "data")]
    file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Event<'a> {
    tenant: String,
    id: Value,
    #[serde(borrow)]
    body: &'a serde_json::value::RawValue,
}

#[derive(Clone, Copy, Debug)]
enum Handled {
    Executed,
    Replayed,
    Mismatched,
    Failed,
}

fn handle(store: &Store, line: &[u8]) -> Result<Handled, Box<dyn Error>> {
    let event: Event = serde_json::from_slice(line)?;
    let id = match event.id {
        Value::String(id) => id,
        Value::Number(id) if !id.is_f64() => id.to_string(),
        _ => return Err("the id must be a string or a 64-bit integer".into()),
    };
    // Your work goes in the handler. This one is safe to repeat, so it resumes after a crash.
    let handler = |attempt: onceward::Attempt| async move {
        Ok(format!("done in attempt {}", attempt.number()))
    };
    match store
        .tenant(event.tenant)?
        .run(id, event.body, handler)
        .resume()
        .wait(Duration::from_secs(60))
        .blocking()
    {
        Ok(ran) => Ok(if ran.replayed { Handled::Replayed } else { Handled::Executed }),
        Err(RunError::Mismatch(_)) => Ok(Handled::Mismatched),
        Err(error) => Err(error.into()),
    }
}

fn consume(
    store: &Store,
    mut input: impl BufRead,
    workers: usize,
) -> Result<[u64; 4], Box<dyn Error>> {
    let counts: [AtomicU64; 4] = Default::default();
    std::thread::scope(|scope| {
        let (queue, lines) = crossbeam_channel::bounded::<(u64, Vec<u8>)>(workers);
        for (lines, counts) in std::iter::repeat_n((lines, &counts), workers) {
            scope.spawn(move || {
                for (number, line) in lines {
                    let handled = handle(store, &line).unwrap_or_else(|error| {
                        eprintln!(
                            "line {number}: {}",
                            error.to_string().replace(" at line 1 ", " at ")
                        );
                        Handled::Failed
                    });
                    if workers == 1 {
                        println!(
                            "{handled:?}: {}",
                            line.escape_ascii().to_string().replace("\\\"", "\"")
                        );
                    }
                    counts[handled as usize].fetch_add(1, Relaxed);
                }
            });
        }
        for number in 1.. {
            let mut line = Vec::new();
            match input.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut line)? as u64 {
                0 => break,
                LINE_BYTES_MAX => {
                    return Err(format!("line {number}: it is 16 MiB or longer").into());
                }
                _ => {}
            }
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if !line.is_empty() {
                queue.send((number, line.to_vec()))?;
            }
        }
        Ok::<_, Box<dyn Error>>(())
    })?;
    Ok(counts.map(AtomicU64::into_inner))
}

fn run(args: Args) -> Result<[u64; 4], Box<dyn Error>> {
    let (Some(data), Some(path)) = (args.data, args.file) else {
        return consume(&Store::in_memory()?, SAMPLE.as_bytes(), 1);
    };
    let file = File::open(&path).map_err(|error| format!("cannot open {path:?}: {error}"))?;
    consume(&Store::builder().admin_socket(true).open(data)?, BufReader::new(file), WORKERS)
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok([executed, replayed, mismatched, failed]) => {
            println!("executed={executed} replayed={replayed} mismatched={mismatched}");
            if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
