//! Rolling restarts of the example `payments` under load, each while a slow request is in flight.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::Parser;
use onceward::Store;
use onceward_benches::keys::Mix;
use onceward_benches::load::{Callers, Load, Until};
use onceward_benches::peers::onceward::Onceward;
use onceward_benches::scratch;

const CLIENTS: u32 = 100;
/// Together they send 1,000 requests a second.
const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Parser)]
#[command(about = "Measures how long requests stall while a service is deployed")]
struct Args {
    /// The example, from `cargo build --release --example payments`
    #[arg(default_value = "target/release/examples/payments")]
    program: PathBuf,
    /// The keys that the store holds at the start
    #[arg(long, default_value_t = 1)]
    millions: u64,
    #[arg(long, default_value_t = 20)]
    restarts: u32,
}

/// Returns once it listens.
fn start(program: &Path, data: &Path, address: SocketAddr) -> io::Result<Child> {
    let mut command = Command::new(program);
    command.arg("--data").arg(data).args(["--listen", &address.to_string()]);
    let mut service = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut lines = BufReader::new(service.stdout.take().expect("piped")).lines();
    lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    std::thread::spawn(|| lines.for_each(drop));
    Ok(service)
}

fn terminate(mut service: Child) -> io::Result<()> {
    Command::new("sh").args(["-c", &format!("kill {}", service.id())]).status()?;
    assert!(service.wait()?.success());
    Ok(())
}

/// Keeps its connection open between requests.
struct Client {
    address: SocketAddr,
    connection: Option<BufReader<TcpStream>>,
}

impl Client {
    /// Returns the response's head.
    fn charge(&mut self, key: u128, delay_ms: u32) -> io::Result<String> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => BufReader::new(TcpStream::connect(self.address)?),
        };
        let body = format!("amount=10&delay_ms={delay_ms}");
        let request = format!(
            "POST /v1/charges HTTP/1.1\r\nHost: shop\r\nAuthorization: Bearer sk_alice\r\n\
             Idempotency-Key: {key}\r\nContent-Type: application/x-www-form-urlencoded\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        connection.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if connection.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        connection.read_exact(&mut vec![0; length.unwrap_or_default()])?;
        self.connection = Some(connection);
        Ok(head)
    }
}

/// Says whether the charge has failed, and prints why.
fn report_failure(answer: io::Result<String>) -> bool {
    let has_failed = !answer.as_ref().is_ok_and(|head| head.starts_with("HTTP/1.1 201"));
    if has_failed {
        eprintln!("a request has failed: {answer:?}");
    }
    has_failed
}

#[derive(Default)]
struct Counts {
    /// From when each request was due.
    latencies: Vec<Duration>,
    reconnections: u64,
    failures: u64,
}

fn send_steadily(address: SocketAddr, mut due: Instant, is_over: &AtomicBool) -> Counts {
    let (mut client, mut counts) = (Client { address, connection: None }, Counts::default());
    while !is_over.load(Relaxed) {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let key = fastrand::u128(..);
        let charged = client.charge(key, 0).or_else(|_| {
            counts.reconnections += 1;
            client.charge(key, 0)
        });
        counts.failures += u64::from(report_failure(charged));
        counts.latencies.push(due.elapsed());
        due += INTERVAL;
    }
    counts
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (args, data, is_over) = (Args::parse(), scratch(), &AtomicBool::new(false));
    let fill = Load::new(
        Callers::Tasks(1024),
        Mix::Fresh,
        256,
        Until::KeysIssued(args.millions * 1_000_000),
    );
    fill.run(&Onceward::on(Store::open(&data)?));
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let (mut service, began) = (start(&args.program, data.path(), address)?, Instant::now());
    let mut total = Counts::default();
    std::thread::scope(|scope| {
        let first_due = (0..CLIENTS).map(|index| began + INTERVAL * index / CLIENTS);
        let clients = Vec::from_iter(
            first_due.map(|due| scope.spawn(move || send_steadily(address, due, is_over))),
        );
        for _ in 0..args.restarts {
            let slow = scope
                .spawn(|| Client { address, connection: None }.charge(fastrand::u128(..), 4000));
            std::thread::sleep(INTERVAL);
            let next = start(&args.program, data.path(), address).expect("the next one starts");
            terminate(std::mem::replace(&mut service, next)).expect("the last one ends");
            total.failures += u64::from(report_failure(slow.join().expect("a client")));
            std::thread::sleep(Duration::from_millis(300) * args.millions as u32);
        }
        is_over.store(true, Relaxed);
        for counts in clients.into_iter().map(|client| client.join().expect("a client")) {
            total.latencies.extend(counts.latencies);
            total.reconnections += counts.reconnections;
            total.failures += counts.failures;
        }
    });
    terminate(service)?;
    let Counts { mut latencies, reconnections, failures } = total;
    latencies.sort_unstable();
    let [p50, p99, longest] =
        [50, 99, 100].map(|percent| latencies[(latencies.len() - 1) * percent / 100]);
    println!(
        "{} requests, {failures} failed, {reconnections} reconnected; p50 {p50:.1?}, p99 {p99:.1?}, longest {longest:.1?}",
        latencies.len()
    );
    Ok(())
}
