//! Reaching a store: through its service's socket, by opening it, or by connecting to its server.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use onceward::internal::{self, Client, Request, Response, Snapshot};
use onceward::{Builder, ErrorKind, Keyring, Store};
use onceward_core::{Blob, Span, State};
use onceward_engine::Opening;
use onceward_engine::fs::{MemoryDirectory, OsDirectory};

use crate::failure::{Exit, Failure, Result};
use crate::location::Location;
use crate::terminal::{Progress, note};

/// The most that a store's settings allow.
const NAME_BYTES_MAX: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// Leaves no trace: recovery runs in memory.
    Read,
    /// The same, and redb checks each of its pages.
    Verify,
    Write,
    /// Adds keys to a store that exists.
    Add,
    Create,
}

pub(crate) enum Target {
    Service(Client),
    Opened(Store),
}

impl Target {
    pub(crate) fn reach(location: &Location, access: Access) -> Result<Self> {
        Self::reach_with(location, access, settings(location)?)
    }

    pub(crate) fn reach_with(
        location: &Location,
        access: Access,
        builder: Builder,
    ) -> Result<Self> {
        if let Some(url) = location.store.to_str().filter(|text| text.contains("://")) {
            return connect(url, location, access, builder).map(Self::Opened);
        }
        directory(&location.store)?;
        if let Some(client) = Client::connect(&location.store)? {
            return Ok(Self::Service(client));
        }
        let builder = with_longest_names(builder);
        let opening = match access {
            Access::Read | Access::Write | Access::Add => Opening::Existing,
            Access::Verify => Opening::ExistingChecked,
            Access::Create => Opening::CreateIfMissing,
        };
        let only_reads = matches!(access, Access::Read | Access::Verify);
        let adjust = |config: &mut onceward_engine::Config| {
            (config.opening, config.cleans) = (opening, !only_reads);
            if only_reads {
                config.reserve_bytes = 0;
            }
        };
        let opened = if only_reads {
            let mut directory = MemoryDirectory::over(OsDirectory::read_only(&location.store));
            if onceward_engine::format_version(&directory) == Some(1) {
                note(
                    "the store has format 1: it is left as it is, and read through a temporary copy",
                );
                directory = directory.with_scratch(tempfile::tempfile);
            }
            internal::open_in(&builder, &directory, adjust)
        } else {
            internal::open_in(&builder, &files_to_write(location), adjust)
        };
        opened.map(Self::Opened).map_err(|error| match error.kind() {
            ErrorKind::Locked => Exit::Locked.because(format!(
                "{error}, and no admin socket answers there. Stop that process, or have it open \
                 the store with Store::builder().admin_socket(true)"
            )),
            _ => error.into(),
        })
    }

    /// It refuses what a new store in a directory would.
    pub(crate) fn in_memory(builder: Builder) -> Result<Self> {
        Ok(Self::Opened(with_longest_names(builder).in_memory()?))
    }

    pub(crate) fn get(&self, tenant: &str, key: &[u8]) -> Result<Option<Snapshot>> {
        let found = self.records(Request::Get { tenant: tenant.into(), key: key.into() })?.0.pop();
        Ok(found.filter(|found| found.0.state != State::Forgotten))
    }

    pub(crate) fn find(&self, tenant: &str, key: &[u8]) -> Result<Snapshot> {
        self.get(tenant, key)?.ok_or_else(|| {
            Exit::NotFound
                .because(format!("tenant {tenant:?} has no key \"{}\"", key.escape_ascii()))
        })
    }

    pub(crate) fn call(&self, request: Request) -> Result<Response> {
        self.call_with(request, Arc::new(|_, _| {}))
    }

    fn call_with(&self, request: Request, progress: onceward_engine::Progress) -> Result<Response> {
        Ok(match self {
            Self::Service(client) => client.call(&request, &*progress),
            Self::Opened(store) => internal::execute(store, request, progress),
        }?)
    }

    /// For work that takes a while and ends in counts.
    pub(crate) fn count(&self, doing: &'static str, request: Request) -> Result<Counted> {
        match self.call_with(request, Progress::new(doing).for_engine())? {
            Response::Counted { records, rows, skipped } => Ok(Counted { records, rows, skipped }),
            _ => Err(wrong_answer()),
        }
    }

    fn records(&self, request: Request) -> Result<(Vec<Snapshot>, Option<Blob>)> {
        match self.call(request)? {
            Response::Records { records, next } => Ok((records, next)),
            _ => Err(wrong_answer()),
        }
    }

    pub(crate) fn pages(
        &self,
        tenant: Option<String>,
        unfinished_for: Option<Duration>,
    ) -> impl Iterator<Item = Result<Vec<Snapshot>>> {
        let mut position = Some(None);
        std::iter::from_fn(move || {
            let request =
                Request::List { tenant: tenant.clone(), unfinished_for, after: position.take()? };
            Some(self.records(request).map(|(records, next)| {
                position = next.map(Some);
                records
            }))
        })
    }
}

/// The store's settings, as far as the arguments give them.
pub(crate) fn settings(location: &Location) -> Result<Builder> {
    settings_for_import(location).map(internal::leaving_encryption_mark)
}

/// The same, except that keys mark the store as one that encrypts.
pub(crate) fn settings_for_import(location: &Location) -> Result<Builder> {
    // The tool does not know the service's `abandoned_ttl`. With one set, it changes no expiry.
    let builder = Store::builder().background_sweep(false).abandoned_ttl(Span::MAX.into());
    let builder = location.max_result_bytes.into_iter().fold(builder, Builder::max_result_bytes);
    let keyring = location.key_file.as_ref().map(Keyring::from_file).transpose()?;
    Ok(keyring.into_iter().fold(builder, Builder::encryption))
}

pub(crate) fn files_to_write(location: &Location) -> OsDirectory {
    let files = OsDirectory::new(&location.store);
    if location.allow_network_file_system { files.allow_network() } else { files }
}

fn with_longest_names(builder: Builder) -> Builder {
    builder.max_key_bytes(NAME_BYTES_MAX).max_tenant_name_bytes(NAME_BYTES_MAX)
}

/// Refuses a server's address where a directory belongs, and does not repeat its password.
pub(crate) fn directory<P: AsRef<Path>>(path: P) -> Result<P> {
    let text = path.as_ref().to_string_lossy();
    if text.contains("://") {
        return Err(
            Exit::Usage.because("this takes a directory, not a URL: use the server's own tools")
        );
    }
    if ["host=", "dbname=", "password="].iter().any(|word| text.contains(word))
        && !path.as_ref().exists()
    {
        return Err(Exit::Usage.because("write the connection string as a postgres:// URL"));
    }
    Ok(path)
}

pub(crate) struct Counted {
    pub(crate) records: u64,
    pub(crate) rows: u64,
    pub(crate) skipped: u64,
}

pub(crate) fn wrong_answer() -> Failure {
    Exit::Failed.because("the service answered another question")
}

fn connect(url: &str, location: &Location, access: Access, store: Builder) -> Result<Store> {
    let read = |path: &Path| {
        std::fs::read(path)
            .map_err(|error| Exit::Usage.because(format!("cannot read {path:?}: {error}")))
    };
    let roots = location.root_certificates.as_deref().map(read).transpose()?.into_iter();
    let url = &*with_password_from_environment(url);
    let namespace = location.namespace.iter();
    // Only an import adds keys that an unfit server could lose.
    let adds_keys = matches!(access, Access::Add | Access::Create);
    let connecting = if url.starts_with("postgres") {
        let builder =
            onceward_postgres::builder(url).store(store).create_table(access == Access::Create);
        let builder = if adds_keys { builder } else { builder.for_inspection() };
        let builder = if location.allow_unsynced { builder.allow_unsynced() } else { builder };
        let builder = roots.fold(builder, |builder, pem| builder.root_certificates(pem));
        namespace.fold(builder, |builder, table| builder.table(table)).connect()
    } else {
        let builder = onceward_redis::builder(url).store(store);
        let builder = if adds_keys { builder } else { builder.report_eviction() };
        let builder = if location.allow_unsynced { builder.allow_unsynced() } else { builder };
        let builder = roots.fold(builder, |builder, pem| builder.root_certificates(pem));
        namespace.fold(builder, |builder, prefix| builder.prefix(prefix)).connect()
    };
    Ok(connecting.blocking()?)
}

/// Adds the password that the server's own client would use, unless the URL has one. Other users of
/// the machine can read the tool's arguments, but not its environment.
fn with_password_from_environment(url: &str) -> String {
    let names: &[&str] = if url.starts_with("postgres") {
        &["PGPASSWORD"]
    } else {
        &["VALKEYCLI_AUTH", "REDISCLI_AUTH"]
    };
    let password = names.iter().filter_map(std::env::var_os).find(|value| !value.is_empty());
    password.and_then(|it| with_password(url, it.as_encoded_bytes())).unwrap_or_else(|| url.into())
}

/// `None` if the URL has a password. PostgreSQL's parameter `password` overrides the added one.
fn with_password(url: &str, password: &[u8]) -> Option<String> {
    let password: String = password.iter().map(|byte| format!("%{byte:02X}")).collect();
    let (scheme, rest) = url.split_once("://")?;
    if scheme.ends_with("unix") {
        // A Redis socket's login is in its parameters.
        let separator = if rest.contains('?') { '&' } else { '?' };
        let has_own = rest.split(['?', '&']).skip(1).any(|pair| pair.starts_with("pass="));
        return (!has_own).then(|| format!("{url}{separator}pass={password}"));
    }
    // A password may hold a `/` or a `?`, and a parameter's value may hold an `@`.
    let ends_login = |&at: &usize| {
        let query = rest[..at].split_once('/').and_then(|(_, path)| path.split_once('?'));
        !query.is_some_and(|(_, query)| query.contains('='))
    };
    let login_end = rest.rmatch_indices('@').map(|(at, _)| at).find(ends_login);
    let (login, server) = login_end.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
    let (user, own) = login.split_once(':').unwrap_or((login, ""));
    own.is_empty().then(|| format!("{scheme}://{user}:{password}@{server}"))
}

#[test]
fn a_password_goes_into_each_form_of_url_that_has_none() {
    for (url, expected) in [
        ("redis://cache", Some("redis://:%40@cache")),
        ("rediss://app:@cache/1", Some("rediss://app:%40@cache/1")),
        ("redis://:own@cache", None),
        (
            "redis+sentinel://a,b/keys?sentinel_password=s@",
            Some("redis+sentinel://:%40@a,b/keys?sentinel_password=s@"),
        ),
        ("redis+unix:///run/redis?db=1", Some("redis+unix:///run/redis?db=1&pass=%40")),
        ("unix:///run/redis?pass=own", None),
        ("postgres:///shop?host=/run", Some("postgres://:%40@/shop?host=/run")),
        ("postgres://app:a/b?c@db", None),
    ] {
        assert_eq!(with_password(url, b"@").as_deref(), expected, "{url}");
    }
}
