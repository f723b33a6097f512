//! A three-step order that kills its own process at a given point, and a reconciler for such orders.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use clap::Parser;
use onceward::{Attempt, Failure, Store, Work};
use rustix::process::{Signal, getpid, kill_process};

#[derive(Parser)]
struct Args {
    /// A directory or a URL
    store: String,
    namespace: String,
    gateway: String,
    /// The order to place. Without it, the reconciler runs until no key is unfinished
    #[arg(long)]
    order: Option<String>,
    /// Counts the points before, inside and after the steps, from 0
    #[arg(long)]
    die_at: Option<u32>,
}

static POINTS_PASSED: AtomicU32 = AtomicU32::new(0);

fn pass_point(args: &Args) -> std::io::Result<()> {
    if Some(POINTS_PASSED.fetch_add(1, SeqCst)) == args.die_at {
        kill_process(getpid(), Signal::KILL)?;
    }
    Ok(())
}

/// Returns the gateway's receipt for each step.
async fn place_order(args: &Args, attempt: Attempt) -> Result<Vec<String>, Failure> {
    let order: String = serde_json::from_slice(attempt.request().ok_or("no request was stored")?)?;
    let mut receipts = Vec::new();
    for name in ["reserve", "charge", "ship"] {
        pass_point(args)?;
        let call_gateway = async |key| {
            pass_point(args)?;
            let (mut gateway, mut receipt) = (TcpStream::connect(&args.gateway)?, String::new());
            gateway.write_all(format!("{key} {order}/{name}\n").as_bytes())?;
            BufReader::new(gateway).read_line(&mut receipt)?;
            pass_point(args)?;
            Ok(receipt)
        };
        receipts.push(attempt.step(name, call_gateway).await?);
    }
    pass_point(args)?;
    Ok(receipts)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (args, lease) = (Args::parse(), Duration::from_secs(2));
    let (url, name) = (&args.store, &args.namespace);
    let store = match url.split_once("://") {
        None => Store::open(url)?,
        Some(("postgres", _)) => {
            onceward_postgres::builder(url).table(name).lease(lease).connect().await?
        }
        Some(("sqlx", rest)) => {
            let pool = sqlx::PgPool::connect(&format!("postgres://{rest}")).await?;
            onceward_sqlx::builder(&pool).table(name).lease(lease).connect().await?
        }
        Some(_) => onceward_redis::builder(url).prefix(name).lease(lease).connect().await?,
    };
    let (tenant, handler) = (store.tenant("shop")?, |attempt| place_order(&args, attempt));
    if let Some(order) = &args.order {
        tenant.run(order, order, handler).store_request().await?;
        return Ok(());
    }
    let mut reconciler =
        tenant.reconciler().backoff(Duration::ZERO, Duration::ZERO).interval(Duration::ZERO);
    while !tenant.unfinished(Duration::ZERO, None).await?.records.is_empty() {
        match reconciler.next().await? {
            Work::Finish(claim) => drop(claim.run(handler).await?),
            Work::GivenUp(record) => return Err(format!("{record:?} was given up").into()),
        }
    }
    Ok(())
}
