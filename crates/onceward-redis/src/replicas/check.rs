//! Whether a primary's replicas could acknowledge a write.

use futures_util::future::join_all;
use onceward_remote::{Fault, Tried};
use redis::{InfoDict, cmd};
use tokio::time::timeout;

use super::policy::Replicas;
use super::roster::Census;
use super::stream::Stream;
use super::waiter::Waiter;
use crate::address::Endpoint;
use crate::connection::Node;
use crate::log::Log;

/// What a check found of one primary's replicas.
#[derive(Default)]
pub(crate) struct Readiness {
    pub(crate) has_spares: bool,
    /// What is set up so that they never will.
    pub(crate) flaw: Option<String>,
    /// Why they would not now.
    pub(crate) shortfall: Option<String>,
}

impl Waiter {
    /// `info` is the primary's. `will_do` judges a replica's log, if writes wait for that.
    pub(crate) async fn check(
        &self,
        info: &InfoDict,
        node: Node<'_>,
        will_do: impl Fn(Log) -> bool,
    ) -> Tried<Readiness> {
        let least = self.prober.policy.least;
        let Some(stream) = Stream::of(info) else {
            let waits = least.is_some() || self.prober.would_take_census(&self.connector);
            let flaw = "does not report its replicas in INFO: connect to the primary itself, or \
                        call allow_failover_loss() and leave out wait_for()";
            return Ok(Readiness { flaw: waits.then(|| flaw.into()), ..Readiness::default() });
        };
        let census = self.prober.census(&self.connector, &stream.id, node).await;
        if matches!(census, Err(Fault::NotReached(_))) {
            self.reconnect();
        }
        let census = census?;
        let has_spares = match &census {
            Census::Taken(roster) => roster.has_spares || !stream.followers.is_empty(),
            Census::FailingOver | Census::Unanswered(_) => true,
            Census::NotNeeded => false,
        };
        // At once, because another node that is down may keep the whole check from ending.
        if has_spares {
            self.set_has_spares(true);
        }
        let flaw = match least {
            Some(Replicas::Synced(count)) => self.check_logs(&stream, count.into(), will_do).await,
            _ => None,
        };
        let (connected, least) = (stream.followers.len(), least.map_or(0, Replicas::count));
        let shortfall = match census {
            _ if connected < least => Some(format!("it has {connected} of {least} replicas")),
            // Writes go on by the last roster.
            Census::Unanswered(_) => None,
            _ => census.awaited(&stream).err(),
        };
        Ok(Readiness { has_spares, flaw, shortfall })
    }

    async fn check_logs(
        &self,
        stream: &Stream,
        wanted: usize,
        will_do: impl Fn(Log) -> bool,
    ) -> Option<String> {
        let replicas = stream.followers.iter().map(|follower| &follower.endpoint);
        let logs = join_all(replicas.clone().map(|replica| self.log_of(replica, stream))).await;
        let (fit, unfit): (Vec<_>, Vec<_>) = replicas.zip(logs).partition(|(_, log)| will_do(*log));
        let (Endpoint { host, port }, log) = unfit.first().filter(|_| fit.len() < wanted)?;
        Some(format!(
            "has a replica at {host}:{port} that does not sync each write, as Replicas::Synced \
             needs: {}, or wait for Replicas::Received",
            log.flaw()?
        ))
    }

    async fn log_of(&self, replica: &Endpoint, stream: &Stream) -> Log {
        let ask = async {
            let address = &self.connector.address;
            let mut replica = address.open(address.beside(replica.clone())).await.ok()?;
            let info: InfoDict = cmd("INFO").query_async(&mut replica).await.ok()?;
            let config = Log::request().query_async(&mut replica).await.ok();
            // From here, the address that the primary knows may lead to another server.
            stream.is_same_as(&info).then(|| Log::of(&info, config))
        };
        timeout(self.prober.patience, ask).await.ok().flatten().unwrap_or(Log::Unknown)
    }
}
