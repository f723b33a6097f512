//! Running `swap.lua`, for one key or for a batch.

use onceward_core::{RecordId, Seen, Swapped, Timestamp};
use onceward_remote::{Batcher, Fault, Tried};
use redis::Value;

use crate::connection::{Connector, Link, fault};
use crate::value::{self, Arguments};

/// A key's name on the server, and what the script is to do with it.
pub(crate) type Call = (String, Arguments);

/// The server's time, and the script's answer for one key.
type Answer = (Timestamp, Value);

const WRITTEN: Value = Value::Int(1);
const FAILED: Value = Value::Int(0);

pub(crate) struct Script {
    source: String,
    hash: String,
    batcher: Batcher<Call, Answer>,
}

impl Script {
    pub(crate) fn new(first_line: &str) -> Self {
        let source = format!("{first_line}\n{}", include_str!("swap.lua"));
        let hash = redis::Script::new(&source).get_hash().into();
        Self { source, hash, batcher: Batcher::default() }
    }

    /// Runs it for `id`, with others if the server allows: a cluster keeps a script to one slot.
    pub(crate) async fn run(
        &self,
        connector: &Connector,
        id: &RecordId,
        call: impl Fn() -> Call,
    ) -> Tried<Swapped> {
        let first = call();
        let is_single = matches!(*connector.link().await?, Link::Single(_));
        if !(is_single && self.batcher.takes(first.1.value.len())) {
            return self.run_alone(connector, id, first).await;
        }
        match self.batcher.submit(first, |calls| self.send_batch(connector, calls)).await? {
            (_, failed) if failed == FAILED => {
                Box::pin(self.run_alone(connector, id, call())).await
            }
            answer => swapped(id, answer),
        }
    }

    async fn run_alone(&self, connector: &Connector, id: &RecordId, call: Call) -> Tried<Swapped> {
        swapped(id, self.send(connector, &[call]).await?.pop().ok_or_else(strange_reply)?)
    }

    async fn send_batch(&self, connector: &Connector, calls: Vec<Call>) -> Tried<Vec<Answer>> {
        match self.send(connector, &calls).await {
            // A proxy in front of several shards may take only one key at a time.
            Err(Fault::Refused(_)) if calls.len() > 1 => {
                Ok(vec![(Timestamp::default(), FAILED); calls.len()])
            }
            answers => answers,
        }
    }

    async fn send(&self, connector: &Connector, calls: &[Call]) -> Tried<Vec<Answer>> {
        let command = |verb: &str, script: &str| {
            let bytes = calls.iter().map(|(name, arguments)| name.len() + arguments.value.len());
            let mut command = redis::Cmd::with_capacity(
                3 + 4 * calls.len(),
                bytes.sum::<usize>() + 64 * (calls.len() + 1),
            );
            command.arg(verb).arg(script).arg(calls.len());
            for (name, _) in calls {
                command.arg(name);
            }
            for (_, Arguments { condition, value, expiry_ms }) in calls {
                command.arg(condition).arg(value).arg(expiry_ms);
            }
            command
        };
        let reply = match connector.try_send(&command("EVALSHA", &self.hash), None).await? {
            // A node that has just started. This also teaches it the script.
            Err(error) if error.code() == Some("NOSCRIPT") => {
                Box::pin(connector.send(&command("EVAL", &self.source), None)).await?
            }
            reply => reply.map_err(fault)?,
        };
        let Value::Array(reply) = reply else { return Err(strange_reply()) };
        let mut answers = reply.into_iter();
        let Some(Value::Int(now)) = answers.next() else { return Err(strange_reply()) };
        Ok(answers.map(|answer| (Timestamp::from_micros(now.cast_unsigned()), answer)).collect())
    }
}

fn swapped(id: &RecordId, (now, answer): Answer) -> Tried<Swapped> {
    let record = match answer {
        written if written == WRITTEN => return Ok(Swapped::Applied(now)),
        Value::BulkString(old) => Some(value::record(id, &old)?.into()),
        // The second is what RESP3 makes of Lua's `false`.
        Value::Nil | Value::Boolean(false) => None,
        _ => return Err(strange_reply()),
    };
    Ok(Swapped::Refused(Seen { record, now }))
}

pub(crate) fn strange_reply() -> Fault {
    Fault::ReplyLost("its reply is not the script's".into())
}
