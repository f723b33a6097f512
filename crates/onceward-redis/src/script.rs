//! Running `swap.lua`, and reading its reply.

use onceward_core::{RecordId, Seen, Swapped, Timestamp};
use onceward_remote::{Fault, Tried};
use redis::{Cmd, Value};

use crate::connection::{Connector, Node, fault};
use crate::value::{self, Arguments};

/// A key's name on the server, and what the script is to do with it.
pub(crate) type Call = (String, Arguments);

/// The server's time, and the script's answer for one key.
pub(crate) type Answer = (Timestamp, Value);

const WRITTEN: Value = Value::Int(1);

pub(crate) struct Script {
    source: String,
    hash: String,
}

impl Script {
    pub(crate) fn new(first_line: &str) -> Self {
        let source = format!("{first_line}\n{}", include_str!("swap.lua"));
        let hash = redis::Script::new(&source).get_hash().into();
        Self { source, hash }
    }

    pub(crate) fn by_hash(&self, calls: &[Call]) -> Cmd {
        command("EVALSHA", &self.hash, calls)
    }

    pub(crate) async fn run(&self, connector: &Connector, call: Call) -> Tried<Answer> {
        let (node, calls) = (Node::OfKey(&call.0), std::slice::from_ref(&call));
        let reply = match connector.try_send(self.by_hash(calls), node).await? {
            // A node that has just started. This also teaches it the script.
            Err(error) if error.code() == Some("NOSCRIPT") => {
                Box::pin(connector.send(command("EVAL", &self.source, calls), node)).await?
            }
            reply => reply.map_err(fault)?,
        };
        answers(reply).and_then(|mut answers| answers.pop()).ok_or_else(strange_reply)
    }
}

fn command(verb: &str, script: &str, calls: &[Call]) -> Cmd {
    let bytes = calls.iter().map(|(name, arguments)| name.len() + arguments.value.len() + 64);
    let mut command = Cmd::with_capacity(3 + 4 * calls.len(), bytes.sum::<usize>() + 64);
    command.arg(verb).arg(script).arg(calls.len());
    for (name, _) in calls {
        command.arg(name);
    }
    for (_, Arguments { condition, value, expiry_ms }) in calls {
        command.arg(condition).arg(value).arg(expiry_ms);
    }
    command
}

/// One for each key, unless the reply is not the script's.
pub(crate) fn answers(reply: Value) -> Option<Vec<Answer>> {
    let mut items = match reply {
        Value::Array(items) => items.into_iter(),
        now => vec![now, WRITTEN].into_iter(),
    };
    let Value::Int(now) = items.next()? else { return None };
    Some(items.map(|answer| (Timestamp::from_micros(now.cast_unsigned()), answer)).collect())
}

pub(crate) fn swapped(id: &RecordId, (now, answer): Answer) -> Tried<Swapped> {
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
    Fault::ReplyLost("its reply is not as expected".into())
}
