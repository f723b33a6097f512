//! The memory of a service whose clients give up after 100 ms, with responses of 1 MiB. Linux only.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use axum::{Router, routing::post};
use clap::Parser;
use onceward::Store;
use onceward_benches::{megabytes, scratch};
use onceward_http::IdempotencyLayer;

const CLIENTS: usize = 50;
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Parser)]
#[command(about = "Measures the peak memory of a service with 50 impatient clients")]
struct Args {
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// How long the handler takes
    #[arg(long, default_value_t = 0)]
    handler_ms: u64,
}

fn send(address: SocketAddr) -> io::Result<()> {
    let (mut socket, deadline) = (TcpStream::connect(address)?, Instant::now() + PATIENCE);
    let key = fastrand::u128(..);
    let request = format!("POST / HTTP/1.1\r\nIdempotency-Key: {key}\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes())?;
    loop {
        socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        if socket.read(&mut [0; 1 << 16])? == 0 {
            return Ok(());
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (args, directory, runtime) = (Args::parse(), scratch(), tokio::runtime::Runtime::new()?);
    // The TTL only bounds the disk that the run takes.
    let store = Store::builder().ttl(Duration::from_secs(20)).open(&directory)?;
    let handler = async move || {
        tokio::time::sleep(Duration::from_millis(args.handler_ms)).await;
        vec![b'x'; 1 << 20]
    };
    let layer = IdempotencyLayer::new(store.clone(), |_| Some("bench".into()));
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    let (address, began) = (listener.local_addr()?, Instant::now());
    runtime.spawn(
        axum::serve(listener, Router::new().route("/", post(handler)).layer(layer)).into_future(),
    );
    std::thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| {
                while began.elapsed().as_secs() < args.seconds {
                    let _timed_out = send(address);
                }
            });
        }
    });
    let stats = store.stats().blocking()?;
    store.close().blocking()?;
    println!(
        "{} keys claimed, {} results not stored, peak memory {:.0} MB",
        stats.claimed,
        stats.results_not_stored,
        megabytes("VmHWM:")
    );
    Ok(())
}
