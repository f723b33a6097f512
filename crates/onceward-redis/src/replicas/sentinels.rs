//! Asking the Sentinels about a primary and its replicas.
//!
//! All are asked, because only the one that leads a planned failover knows of it at first.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use onceward_core::{Error, ErrorKind};
use onceward_remote::{Fault, Tried};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{ConnectionInfo, RedisError, RedisResult};
use tokio::time::timeout_at;

use super::roster::{Census, Roster, Slots};
use crate::address::{Address, Endpoint};

/// How long the others may take once one Sentinel has answered.
const GRACE: Duration = Duration::from_millis(250);
/// One that missed that is still asked, but for this long nothing waits for it.
const SILENCE: Duration = Duration::from_secs(10);

pub(crate) struct Sentinels {
    name: String,
    all: Vec<Sentinel>,
}

struct Sentinel {
    server: ConnectionInfo,
    connection: Mutex<Option<MultiplexedConnection>>,
    silent_at: Mutex<Option<Instant>>,
}

/// What a Sentinel says of one server.
struct Entry(HashMap<String, String>);

/// What one Sentinel knows.
struct View {
    primary: Entry,
    replicas: Vec<Entry>,
    peers: Vec<Entry>,
}

impl Sentinels {
    pub(crate) fn at(address: &Address) -> Option<Self> {
        let (servers, name) = address.sentinels()?;
        let sentinel = |server: &ConnectionInfo| Sentinel {
            server: server.clone(),
            connection: Mutex::default(),
            silent_at: Mutex::default(),
        };
        Some(Self { name: name.into(), all: servers.iter().map(sentinel).collect() })
    }

    /// Fails if they name another primary than `ours`.
    pub(crate) async fn census(
        &self,
        address: &Address,
        ours: &Endpoint,
        patience: Duration,
    ) -> Tried<Census> {
        let ask = async |index: usize| (index, self.all[index].view(address, &self.name).await);
        let mut answers: FuturesUnordered<_> = (0..self.all.len()).map(ask).collect();
        let mut expected: HashSet<_> =
            (0..self.all.len()).filter(|&index| !self.all[index].is_silent()).collect();
        let (mut views, mut failure) = (Vec::new(), None::<RedisError>);
        let mut deadline = Instant::now() + patience;
        while views.is_empty() || !expected.is_empty() {
            let Ok(Some((index, view))) = timeout_at(deadline.into(), answers.next()).await else {
                break;
            };
            expected.remove(&index);
            match view {
                Ok(view) => {
                    views.push(view);
                    deadline = deadline.min(Instant::now() + GRACE);
                }
                Err(error) if error.code() == Some("NOPERM") => return Err(denied(&error)),
                Err(error) => failure = Some(error),
            }
        }
        if views.is_empty() {
            let why = failure.map_or("they do not answer".into(), |error| error.to_string());
            return Ok(Census::Unanswered(why));
        }
        for index in expected {
            *self.all[index].silent_at.lock() = Some(Instant::now());
        }
        judge(views, ours)
    }

    pub(crate) fn disconnect(&self) {
        self.all.iter().for_each(|sentinel| *sentinel.connection.lock() = None);
    }
}

fn denied(error: &RedisError) -> Fault {
    let message = format!(
        "a Sentinel does not tell this user about the replicas: grant sentinel|master, \
         sentinel|replicas and sentinel|sentinels ({error})"
    );
    Error::new(ErrorKind::Unsupported, message).into()
}

fn judge(mut views: Vec<View>, ours: &Endpoint) -> Tried<Census> {
    let epoch = |view: &View| view.primary.number("config-epoch");
    let newest = views.iter().map(epoch).max();
    views.retain(|view| Some(epoch(view)) == newest);
    let (leaders, views): (Vec<_>, Vec<_>) =
        views.iter().partition(|view| view.primary.is("failover_in_progress"));
    let names_ours = |view: &&View| view.primary.endpoint().as_ref() == Some(ours);
    if !views.is_empty() && !views.iter().any(names_ours) {
        return Err(Fault::NotReached("the Sentinels name another primary".into()));
    } else if !leaders.is_empty() {
        return Ok(Census::FailingOver);
    }
    // The one that asks the most of a write.
    let rosters = views.into_iter().map(View::roster);
    let strictest = rosters.max_by_key(|roster| (roster.up, roster.has_spares));
    Ok(strictest.map_or(Census::FailingOver, Census::Taken))
}

impl Sentinel {
    fn is_silent(&self) -> bool {
        self.silent_at.lock().is_some_and(|at| at.elapsed() < SILENCE)
    }

    /// The connection is kept only if it answers.
    async fn view(&self, address: &Address, name: &str) -> RedisResult<View> {
        let kept = self.connection.lock().take();
        let mut connection = match kept {
            Some(connection) => connection,
            None => address.open(self.server.clone()).await?,
        };
        let mut ask = redis::pipe();
        for subject in ["MASTER", "REPLICAS", "SENTINELS"] {
            ask.cmd("SENTINEL").arg(subject).arg(name);
        }
        let replies = connection.send_packed_commands(&ask, 0, ask.len()).await?;
        *self.connection.lock() = Some(connection);
        let replies = redis::Value::Array(replies).extract_error()?;
        let (primary, replicas, peers): (_, Vec<_>, Vec<_>) = redis::from_redis_value(replies)?;
        let entries = |fields: Vec<_>| fields.into_iter().map(Entry).collect();
        Ok(View { primary: Entry(primary), replicas: entries(replicas), peers: entries(peers) })
    }
}

impl View {
    fn roster(&self) -> Roster {
        let (down, up): (Vec<_>, Vec<_>) = self.replicas.iter().partition(|it| self.is_down(it));
        // One server can be listed under both its name and its address.
        let up: HashSet<_> =
            up.iter().map(|replica| replica.text("runid").or(replica.text("name"))).collect();
        Roster {
            up: up.len(),
            down: down.into_iter().filter_map(Entry::endpoint).collect(),
            slots: Slots::all(),
            has_spares: !self.replicas.is_empty(),
        }
    }

    /// A Sentinel that is cut off with the primary marks every replica down, while the others
    /// promote one. So its mark counts only if it has heard from a majority since it made it.
    fn is_down(&self, replica: &Entry) -> bool {
        let Some(marked_ms_ago) = replica.number("s-down-time") else { return false };
        let is_in_touch = |peer: &&Entry| {
            let heard_ms_ago = peer.number("last-ok-ping-reply");
            !peer.is("s_down") && heard_ms_ago.is_some_and(|heard| heard < marked_ms_ago)
        };
        2 * (1 + self.peers.iter().filter(is_in_touch).count()) > 1 + self.peers.len()
    }
}

impl Entry {
    fn text(&self, field: &str) -> Option<&str> {
        self.0.get(field).map(String::as_str).filter(|text| !text.is_empty())
    }

    fn number(&self, field: &str) -> Option<u64> {
        self.text(field)?.parse().ok()
    }

    fn is(&self, flag: &str) -> bool {
        self.text("flags").is_some_and(|flags| flags.split(',').any(|it| it == flag))
    }

    fn endpoint(&self) -> Option<Endpoint> {
        Some(Endpoint { host: self.text("ip")?.into(), port: self.text("port")?.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(text: &str) -> Entry {
        let fields = text.split(' ').filter_map(|pair| pair.split_once('='));
        Entry(fields.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// With one replica that was marked down 500 ms ago.
    fn view(primary: &str, peers_heard_ms_ago: [u64; 2]) -> View {
        View {
            primary: entry(&format!("ip=host {primary}")),
            replicas: vec![entry("name=r ip=host port=2 flags=s_down,slave s-down-time=500")],
            peers: peers_heard_ms_ago.map(|ms| entry(&format!("last-ok-ping-reply={ms}"))).into(),
        }
    }

    fn census(views: impl Into<Vec<View>>) -> Option<Census> {
        judge(views.into(), &Endpoint { host: "host".into(), port: 1 }).ok()
    }

    #[test]
    fn a_sentinel_that_may_be_cut_off_marks_no_replica_down() {
        let up = |heard: &[[u64; 2]]| match census(Vec::from_iter(
            heard.iter().map(|&ms| view("port=1", ms)),
        )) {
            Some(Census::Taken(roster)) => roster.up,
            other => panic!("{other:?}"),
        };
        assert_eq!(up(&[[100, 9000]]), 0);
        assert_eq!(up(&[[900, 9000]]), 1);
        assert_eq!(up(&[[100, 100], [900, 900]]), 1);
    }

    #[test]
    fn one_sentinel_that_knows_of_a_failover_outweighs_the_others() {
        let old = || view("port=1 config-epoch=3", [0, 0]);
        let leader = view("port=1 config-epoch=3 flags=master,failover_in_progress", [0, 0]);
        assert_eq!(census([old(), leader, old()]), Some(Census::FailingOver));
        assert_eq!(census([old(), view("port=2 config-epoch=4", [0, 0]), old()]), None);
    }
}
