//! Where the server is: at the URLs that were given, or wherever the Sentinels say.

use std::fmt::Display;

use futures_util::future::select_ok;
use onceward_core::{Error, ErrorKind, Result};
use onceward_remote::tls;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, InfoDict, IntoConnectionInfo,
    RedisResult, TlsCertificates, cmd,
};
use rustls::crypto::CryptoProvider;

/// Calls that may wait for the connection's writer before their senders do.
const PIPELINE_CALLS: usize = 4096;
const SENTINEL_PORT: u16 = 26379;

#[derive(Clone)]
pub(crate) enum Link {
    Single {
        connection: MultiplexedConnection,
        /// What the Sentinels call the server, if it was found through them.
        named: Option<Endpoint>,
    },
    Cluster(ClusterConnection),
}

/// A server, as another server names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Endpoint {
    fn with(self, settings: &ConnectionInfo) -> ConnectionInfo {
        let Self { host, port } = self;
        settings.clone().set_addr(match uses_tls(settings) {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        })
    }
}

pub(crate) struct Address {
    /// The servers to start from, or the Sentinels.
    seeds: Vec<ConnectionInfo>,
    /// The nodes that the cluster last listed, for when the seeds are the ones that failed.
    nodes: Mutex<Vec<Endpoint>>,
    monitored: Option<Monitored>,
    certificates: Option<TlsCertificates>,
}

/// A primary that Sentinels know.
struct Monitored {
    name: String,
    /// All but its address.
    settings: ConnectionInfo,
}

fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the Redis URL is not valid: {cause}"))
}

fn uses_tls(server: &ConnectionInfo) -> bool {
    matches!(server.addr(), ConnectionAddr::TcpTls { .. })
}

impl Address {
    pub(crate) fn new(urls: &[String], root_certificates: Option<Vec<u8>>) -> Result<Self> {
        let (seeds, monitored) = match urls {
            [url] if url.split_once("://").is_some_and(|(it, _)| it.ends_with("+sentinel")) => {
                of_sentinels(url.trim()).map(|(seeds, monitored)| (seeds, Some(monitored)))?
            }
            _ => {
                let seeds = urls.iter().map(|url| url.as_str().into_connection_info());
                (seeds.collect::<RedisResult<_>>().map_err(invalid)?, None)
            }
        };
        if let Some(pem) = &root_certificates {
            tls::roots(tls::certificates(pem)?)?;
            if !seeds.iter().all(uses_tls) {
                return Err(tls::invalid("root certificates need a URL that starts with rediss"));
            }
        }
        if seeds.iter().any(uses_tls) {
            // The driver takes no provider but the process's default, and panics without one.
            let _chosen_before = CryptoProvider::clone(&*tls::provider()?).install_default();
        }
        let certificates =
            root_certificates.map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) });
        Ok(Self { seeds, nodes: Mutex::default(), monitored, certificates })
    }

    /// The Sentinels, and their name for the primary.
    pub(crate) fn sentinels(&self) -> Option<(&[ConnectionInfo], &str)> {
        self.monitored.as_ref().map(|monitored| (&*self.seeds, &*monitored.name))
    }

    pub(crate) fn remember(&self, nodes: Vec<Endpoint>) {
        *self.nodes.lock() = nodes;
    }

    /// Another server of the same deployment, with the same login.
    pub(crate) fn beside(&self, endpoint: Endpoint) -> ConnectionInfo {
        endpoint.with(self.monitored.as_ref().map_or(&self.seeds[0], |it| &it.settings))
    }

    /// Time-outs and retries are the caller's.
    pub(crate) async fn connect(&self) -> RedisResult<Link> {
        if let Some(monitored) = &self.monitored {
            let tries = self.seeds.iter().map(|seed| Box::pin(self.ask_sentinel(seed, monitored)));
            return Ok(select_ok(tries).await?.0);
        }
        let nodes = self.nodes.lock().clone();
        if !nodes.is_empty() {
            return self.join_cluster(nodes).await;
        }
        let mut single =
            select_ok(self.seeds.iter().map(|seed| Box::pin(self.open(seed.clone())))).await?.0;
        let info: InfoDict = cmd("INFO").arg("cluster").query_async(&mut single).await?;
        if info.get::<u8>("cluster_enabled") != Some(1) {
            if self.seeds.len() > 1 {
                let why = "seeds are for a cluster, and this server is not in one";
                return Err((redis::ErrorKind::InvalidClientConfig, why).into());
            }
            return Ok(Link::Single { connection: single, named: None });
        }
        self.join_cluster(nodes).await
    }

    async fn join_cluster(&self, nodes: Vec<Endpoint>) -> RedisResult<Link> {
        let is_new = |node: &ConnectionInfo| self.seeds.iter().all(|it| it.addr() != node.addr());
        let nodes = nodes.into_iter().map(|node| self.beside(node)).filter(is_new);
        let cluster = ClusterClient::builder(self.seeds.iter().cloned().chain(nodes)).retries(3);
        let cluster = self.certificates.iter().cloned().fold(cluster, |it, roots| it.certs(roots));
        cluster.build()?.get_async_connection().await.map(Link::Cluster)
    }

    pub(crate) async fn open(&self, server: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let config = (AsyncConnectionConfig::new().set_response_timeout(None))
            .set_connection_timeout(None)
            .set_pipeline_buffer_size(PIPELINE_CALLS);
        let client = match self.certificates.clone() {
            Some(certificates) => Client::build_with_tls(server, certificates),
            None => Client::open(server),
        };
        client?.get_multiplexed_async_connection_with_config(&config).await
    }

    /// Connects to the server that one Sentinel names, if that server agrees that it is the primary.
    async fn ask_sentinel(
        &self,
        sentinel: &ConnectionInfo,
        Monitored { name, settings }: &Monitored,
    ) -> RedisResult<Link> {
        let mut ask = cmd("SENTINEL");
        ask.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
        let named: Option<(String, u16)> =
            ask.query_async(&mut self.open(sentinel.clone()).await?).await?;
        let why = "the Sentinel knows no primary of this name";
        let (host, port) = named
            .ok_or_else(|| (redis::ErrorKind::InvalidClientConfig, why, format!("{name:?}")))?;
        let named = Endpoint { host, port };
        let mut primary = self.open(named.clone().with(settings)).await?;
        let info: InfoDict = cmd("INFO").arg("replication").query_async(&mut primary).await?;
        if info.get::<String>("role").is_some_and(|role| role == "master") {
            return Ok(Link::Single { connection: primary, named: Some(named) });
        }
        Err((redis::ErrorKind::Io, "the Sentinel names a replica").into())
    }
}

/// Reads `redis+sentinel://[user:password@]host[:port],.../name[/database][?parameters]`.
fn of_sentinels(url: &str) -> Result<(Vec<ConnectionInfo>, Monitored)> {
    let (scheme, rest) = url.split_once("+sentinel://").unwrap_or_default();
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let (name, database) = path.split_once('/').unwrap_or((path, ""));
    if name.is_empty() {
        return Err(invalid("the primary's name must follow the Sentinels, after a `/`"));
    }
    let mut login = redis::RedisConnectionInfo::default();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let decode = |text| percent_decode_str(text).decode_utf8().map_err(invalid);
        login = match pair.split_once('=') {
            Some(("sentinel_username", user)) => login.set_username(decode(user)?),
            Some(("sentinel_password", password)) => login.set_password(decode(password)?),
            _ => return Err(invalid("its parameters are sentinel_username and sentinel_password")),
        };
    }
    let parse = |rest: String| format!("{scheme}://{rest}").into_connection_info().map_err(invalid);
    let sentinel = |host: &str| {
        let has_port = host.contains(':') && !host.ends_with(']');
        let sentinel =
            parse(if has_port { host.into() } else { format!("{host}:{SENTINEL_PORT}") });
        Ok(sentinel?.set_redis_settings(login.clone()))
    };
    let monitored = Monitored {
        name: percent_decode_str(name).decode_utf8().map_err(invalid)?.into(),
        settings: parse(format!("{credentials}primary/{database}"))?,
    };
    Ok((hosts.split(',').map(sentinel).collect::<Result<_>>()?, monitored))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentinel_url_keeps_the_two_logins_apart() {
        let url = "rediss+sentinel://app:p%40ss@one,[::1],two:7/keys/3?sentinel_password=s%26";
        let (sentinels, Monitored { name, settings }) = of_sentinels(url).unwrap();
        let addresses: Vec<_> = sentinels.iter().map(|it| it.addr().to_string()).collect();
        assert_eq!(addresses, ["one:26379", "::1:26379", "two:7"]);
        let (sentinel, primary) = (sentinels[0].redis_settings(), settings.redis_settings());
        assert_eq!((sentinel.username(), sentinel.password()), (None, Some("s&")));
        assert_eq!((primary.username(), primary.password()), (Some("app"), Some("p@ss")));
        assert_eq!((&*name, primary.db(), uses_tls(&settings)), ("keys", 3, true));
    }
}
