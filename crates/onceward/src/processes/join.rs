//! One try to become the host's guest, or else the host.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::{EncryptionMark, Error, ErrorKind, Result};
use onceward_engine::fs::{Directory, OsDirectory};
use onceward_engine::{Config, Engine, Opening, Sharing};

use super::host::Host;
use super::listener::{Listener, ServiceSlot};
use super::presence::Presence;
use super::socket::Connection;
use super::wire::{GuestSettings, Hello, Welcome};

/// A try gives a host this long to answer, so that the caller can count the time that it waits.
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(1);

pub(super) enum Role {
    Guest(Connection, Welcome),
    Host(Arc<Host>, Listener),
}

impl Role {
    pub(super) fn welcome(&self) -> Welcome {
        match self {
            Self::Guest(_, welcome) => *welcome,
            Self::Host(host, _) => host.welcome(),
        }
    }
}

pub(super) struct Joiner {
    pub(super) directory: OsDirectory,
    pub(super) config: Config,
    pub(super) write_bytes_max: u64,
    pub(super) service: ServiceSlot,
}

impl Joiner {
    pub(super) fn path(&self) -> PathBuf {
        self.directory.path().into()
    }

    pub(super) fn guest_settings(&self) -> GuestSettings {
        GuestSettings {
            durability: self.config.durability,
            write_bytes_max: self.write_bytes_max,
            transaction_bytes_max: self.config.transaction_bytes_max,
            cap: self.config.cap,
            encryption_mark: self.config.encryption_mark,
        }
    }

    /// From here on it accepts only this store, never creates one, and leaves its mark alone. If it
    /// takes over, it syncs as this host did, since the other guests may count on that.
    pub(super) fn follow(&mut self, host: Welcome) {
        self.config.sharing = Sharing::TakingOver(host.identity);
        self.config.durability = host.durability;
        self.config.opening = Opening::Existing;
        self.config.encryption_mark = EncryptionMark::Leave;
    }

    /// Creates `presence` if there is none. It does so only in a store of this release's format,
    /// because two processes that start together would each keep the other from migrating it.
    pub(super) fn try_join(&self, presence: &mut Option<Presence>) -> Result<Role> {
        let path = self.path();
        let mut process = || match presence {
            Some(presence) => Ok::<_, Error>(presence.process),
            None => Ok(presence.insert(Presence::create(&path)?).process),
        };
        if let Some(mut connection) = Connection::open(&path, HANDSHAKE_TIME_MAX)?
            && let hello = Hello::Guest(process()?, self.guest_settings())
            && let Some(Some(welcome)) = connection.introduce(&path, &hello)?
        {
            if matches!(self.config.sharing, Sharing::TakingOver(own) if own != welcome.identity) {
                return Err(Error::new(
                    ErrorKind::NotAStore,
                    format!("{path:?} now holds another store"),
                ));
            }
            return Ok(Role::Guest(connection, welcome));
        }
        let engine = Arc::new(Engine::open(&self.directory, self.config.clone())?);
        let host = Arc::new(Host::new(engine, process()?, path.clone()));
        Ok(Role::Host(host.clone(), Listener::start(&path, self.service.clone(), Some(host))?))
    }
}
