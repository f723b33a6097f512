//! The servers that a connection string names, and finding the primary among them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use onceward::Result;
use onceward_sql::{Failure, Session, describe};
use tokio::time::timeout;
use tokio_postgres::Config;
use tokio_postgres::config::{LoadBalanceHosts, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::connection::Connection;
use crate::connection_string::{Parameters, invalid};
use crate::tls::Tls;

/// How long a host has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

/// Parameters of libpq, and of the tools that hosted providers write URLs for, that change nothing
/// that the store relies on.
const IGNORED: [&str; 15] = [
    "client_encoding",
    "connection_limit",
    "gssdelegation",
    "gsslib",
    "krbsrvname",
    "max_protocol_version",
    "pgbouncer",
    "pool_mode",
    "pool_timeout",
    "schema",
    "sslcompression",
    "sslsni",
    "statement-cache-capacity",
    "supa",
    "uselibpqcompat",
];

pub(crate) struct Hosts {
    configs: Vec<Config>,
    tls: Option<MakeRustlsConnect>,
    /// The host that answered last, which is tried first.
    current: AtomicUsize,
}

impl Hosts {
    pub(crate) fn new(text: &str, root_certificates: Option<Vec<u8>>) -> Result<Self> {
        let mut parameters = Parameters::parse(text)?;
        let tls = Tls::new(&mut parameters, root_certificates)?;
        let addresses = parameters.take_list("hostaddr")?;
        let (mut names, ports) = (parameters.take_list("host")?, parameters.take_list("port")?);
        if names.is_empty() {
            names.clone_from(&addresses);
        }
        if names.is_empty() || names.iter().any(String::is_empty) {
            return Err(invalid("it names no host; for a socket, give its directory as `host`"));
        }
        if ports.len() > 1 && ports.len() != names.len()
            || !addresses.is_empty() && addresses.len() != names.len()
        {
            return Err(invalid("`host`, `hostaddr` and `port` list different numbers of hosts"));
        }
        let common = common_config(parameters)?;
        let config_of = |(index, name): (usize, &String)| {
            let (mut config, is_socket) = (common.clone(), name.starts_with('/'));
            config.host(name).ssl_mode(if is_socket { SslMode::Disable } else { tls.mode });
            if let Some(address) = addresses.get(index) {
                config.hostaddr(address.parse().map_err(|_| invalid("`hostaddr` is no address"))?);
            }
            if let Some(port) = ports.get(index).or(ports.first()).filter(|port| !port.is_empty()) {
                config.port(port.parse().map_err(|_| invalid("a port is not a number"))?);
            }
            Ok(config)
        };
        let mut configs: Vec<_> = names.iter().enumerate().map(config_of).collect::<Result<_>>()?;
        if common.get_load_balance_hosts() == LoadBalanceHosts::Random {
            fastrand::shuffle(&mut configs);
        }
        Ok(Self { configs, tls: tls.connector, current: 0.into() })
    }

    pub(crate) async fn connect(&self, session: &Session) -> Result<Connection, Failure> {
        let connected = timeout(session.connect_timeout, self.first_to_answer(session)).await;
        connected.unwrap_or_else(|_| Err(Failure::not_sent("it does not answer")))
    }

    async fn first_to_answer(&self, session: &Session) -> Result<Connection, Failure> {
        let (first, count) = (self.current.load(Relaxed), self.configs.len());
        let mut waiting = (first..first + count).map(|index| async move {
            let config = &self.configs[index % count];
            (index % count, Connection::open(config, self.tls.clone(), session).await)
        });
        let (mut trying, mut failure) = (FuturesUnordered::new(), Failure::not_sent(""));
        loop {
            trying.extend(waiting.next());
            match timeout(HEAD_START, trying.next()).await {
                Ok(Some((index, Ok(connection)))) => {
                    self.current.store(index, Relaxed);
                    return Ok(connection);
                }
                // What a server said tells more than that another is down.
                Ok(Some((_, Err(next)))) if failure.code.is_none() => failure = next,
                Ok(None) => return Err(failure.before_sending()),
                _ => {}
            }
        }
    }
}

/// All but the hosts and TLS. The driver reads the values, and refuses names that it does not know.
fn common_config(mut parameters: Parameters) -> Result<Config> {
    let (password, mut pairs) = (parameters.take_bytes("password"), String::new());
    let fallback_name = parameters.take("fallback_application_name")?;
    for name in parameters.names() {
        let Some(value) = parameters.take(&name)? else { continue };
        let name = match (name.as_str(), value.as_str()) {
            (name, _) if IGNORED.contains(&name) => continue,
            ("gssencmode", "disable" | "prefer") => continue,
            // A standby is always passed over.
            ("target_session_attrs", "primary" | "prefer-standby") => continue,
            ("target_session_attrs", "standby" | "read-only") => {
                return Err(invalid("`target_session_attrs` asks for a server that cannot write"));
            }
            ("keepalives_count", _) => "keepalives_retries",
            (name, _) if name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it)) => {
                name
            }
            _ => return Err(invalid("a parameter has a name that is not one")),
        };
        pairs += &format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"));
    }
    let mut config: Config = pairs.parse().map_err(|error| invalid(describe(&error)))?;
    if let Some(password) = password {
        config.password(password);
    }
    if config.get_application_name().is_none() {
        config.application_name(fallback_name.as_deref().unwrap_or("onceward"));
    }
    Ok(config)
}
