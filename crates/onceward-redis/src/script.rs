//! Running `swap.lua`, which can judge any swap.

use std::sync::Arc;

use onceward_core::{RecordId, Seen, Swapped, Timestamp};
use onceward_remote::Tried;
use redis::{Cmd, FromRedisValue, Pipeline, RedisResult, Value, cmd};

use crate::connection::{Connector, Node, fault, strange_reply};
use crate::replicas::{Answer, Waiter};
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
        waiter: &Arc<Waiter>,
        (id, name): (&RecordId, &str),
        Arguments { condition, value, expiry }: Arguments,
        answer: Answer,
    ) -> Tried<Swapped> {
        let command = |verb: &str, script: &str| {
            let mut command = cmd(verb);
            command.arg(script).arg(1).arg(name).arg(&condition).arg(&value).arg(expiry.option());
            command
        };
        let reply: Vec<Value> =
            match send(connector, waiter, command("EVALSHA", &self.hash), name, answer).await? {
                // A node that has just started. This also teaches it the script.
                Err(error) if error.code() == Some("NOSCRIPT") => {
                    Box::pin(send(connector, waiter, command("EVAL", &self.source), name, answer))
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

async fn send(
    connector: &Connector,
    waiter: &Arc<Waiter>,
    command: Cmd,
    name: &str,
    answer: Answer,
) -> Tried<RedisResult<Vec<Value>>> {
    let Some(deadline) = waiter.deadline(answer) else {
        return connector.try_send(command, Node::OfKey(name)).await;
    };
    Box::pin(async {
        let mut commands = Pipeline::new();
        Waiter::mark(commands.add_command(command));
        let mut replies = connector.send_all(commands, Node::OfKey(name)).await?;
        let (mark, reply) = (replies.pop(), replies.pop().ok_or_else(strange_reply)?);
        let reply = reply.extract_error().and_then(|value| Ok(Vec::from_redis_value(value)?));
        // An error acknowledges nothing, but this one says that the server is no primary any more.
        if reply.as_ref().err().is_none_or(|error| error.code() == Some("READONLY")) {
            waiter.wait(mark, name, deadline).await?;
        }
        Ok(reply)
    })
    .await
}
