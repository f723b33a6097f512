//! Running `swap.lua`, which can judge any swap.

use onceward_core::{RecordId, Seen, Swapped, Timestamp};
use onceward_remote::{Fault, Tried};
use redis::{Value, cmd};

use crate::connection::{Connector, Node, fault};
use crate::value::{self, Arguments};

pub(crate) struct Script {
    pub(crate) source: String,
    pub(crate) hash: String,
}

impl Script {
    pub(crate) fn new(source: String) -> Self {
        Self { hash: redis::Script::new(&source).get_hash().into(), source }
    }

    pub(crate) fn swap(first_line: &str) -> Self {
        Self::new(format!("{first_line}\n{}", include_str!("swap.lua")))
    }

    pub(crate) async fn run(
        &self,
        connector: &Connector,
        (id, name): (&RecordId, &str),
        Arguments { condition, value, expiry }: Arguments,
    ) -> Tried<Swapped> {
        let command = |verb: &str, script: &str| {
            let mut command = cmd(verb);
            command.arg(script).arg(1).arg(name).arg(&condition).arg(&value).arg(expiry.option());
            command.arg(connector.replicas.is_some());
            command
        };
        let node = Node::OfKey(name);
        let reply: Vec<Value> =
            match connector.try_write(command("EVALSHA", &self.hash), node).await? {
                // A node that has just started. This also teaches it the script.
                Err(error) if error.code() == Some("NOSCRIPT") => {
                    Box::pin(connector.try_write(command("EVAL", &self.source), node))
                        .await?
                        .map_err(fault)?
                }
                reply => reply.map_err(fault)?,
            };
        let [Value::Int(now), rest @ ..] = &reply[..] else { return Err(strange_reply()) };
        let now = Timestamp::from_micros(now.cast_unsigned());
        let record = match rest {
            [Value::Int(1)] => return Ok(Swapped::Applied(now)),
            [Value::Int(expires_ms), Value::BulkString(old)] => {
                Some(value::record(id, old, *expires_ms)?.into())
            }
            [] => None,
            _ => return Err(strange_reply()),
        };
        Ok(Swapped::Refused(Seen { record, now }))
    }
}

pub(crate) fn strange_reply() -> Fault {
    Fault::ReplyLost("its reply is not as expected".into())
}
