//! Consumes a Redis Stream in batches, and ships each order once. Kill it and run it again.
//!
//!     redis-cli XADD orders '*' id order-1 item book
//!     cargo run --release --example streams -- --data DIR --redis redis://127.0.0.1
//!
//! Redis is the broker here, and the keys are in an embedded store. The hash `orders:shipments`
//! stands for a carrier that deduplicates by idempotency key, as payment gateways do.

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use onceward::{Attempt, Failure, RunError, Store};
use redis::streams::{StreamId, StreamReadOptions, StreamReadReply};
use redis::{Commands, Connection, RedisResult};

const GROUP: &str = "shipping";
const BATCH_MESSAGES: usize = 500;
/// As an id to read from: the messages that this consumer was given and has not acknowledged.
const PENDING: &str = "0";
const NEW: &str = ">";

#[derive(Parser)]
struct Args {
    /// The store's directory
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    #[arg(long, value_name = "URL", default_value = "redis://127.0.0.1")]
    redis: String,
    #[arg(long, default_value = "orders")]
    stream: String,
    /// Stop once no message is left
    #[arg(long)]
    drain: bool,
}

fn read(broker: &mut Connection, stream: &str, from: &str) -> RedisResult<Vec<StreamId>> {
    let options =
        StreamReadOptions::default().group(GROUP, "consumer-1").count(BATCH_MESSAGES).block(500);
    let reply: Option<StreamReadReply> = broker.xread_options(&[stream], &[from], &options)?;
    Ok(reply.into_iter().flat_map(|reply| reply.keys).flat_map(|stream| stream.ids).collect())
}

/// After a crash this may see an order again, and then has the same downstream key for it.
fn ship(
    carrier: &mut Connection,
    stream: &str,
    orders: &[(String, Attempt)],
) -> Vec<Result<(), Failure>> {
    let mut requests = redis::pipe();
    for (item, attempt) in orders {
        let shipment = format!("{} {item}", attempt.key().escape_ascii());
        requests.hset_nx(format!("{stream}:shipments"), attempt.downstream_key(), shipment);
    }
    let shipped = requests.exec(carrier).map_err(|error| error.to_string());
    orders.iter().map(|_| Ok(shipped.clone()?)).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let Args { data, redis, stream, drain } = Args::parse();
    let tenant = Store::open(data)?.tenant("shop")?;
    let mut broker = redis::Client::open(redis)?.get_connection()?;
    match broker.xgroup_create_mkstream(&stream, GROUP, "0") {
        Err(error) if error.code() == Some("BUSYGROUP") => {}
        created => created?,
    }
    loop {
        let mut messages = read(&mut broker, &stream, PENDING)?;
        if messages.is_empty() {
            messages = read(&mut broker, &stream, NEW)?;
        }
        if messages.is_empty() && drain {
            return Ok(());
        }
        // The producer's id is the key, because the broker gives each copy an id of its own.
        let field = |message: &StreamId, name| message.get::<String>(name).unwrap_or_default();
        let orders = messages.iter().map(|message| (field(message, "id"), field(message, "item")));
        let handler = async |new: Vec<_>| ship(&mut broker, &stream, &new);
        let reports = tenant.run_many(orders, handler).resume().blocking()?;

        let mut answers = redis::pipe();
        for (message, report) in messages.iter().zip(reports) {
            match report {
                Ok(_) => {}
                Err(error) if error.is_done() => {}
                // No retry can mend an id that was reused or is missing, so somebody must look.
                Err(error)
                    if matches!(error, RunError::Mismatch(_))
                        || field(message, "id").is_empty() =>
                {
                    answers.hset(format!("{stream}:dead"), &message.id, error.to_string());
                }
                // The message stays pending, and the next run reads it first.
                Err(error) => return Err(error.into()),
            }
            answers.xack(&stream, GROUP, &[&message.id]);
        }
        if !messages.is_empty() {
            answers.exec(&mut broker)?;
            println!("acknowledged {}", messages.len());
        }
    }
}
