//! One of the processes that share a store, from its opening to its close. A thread of its own keeps
//! it connected, and takes over when the host has gone.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use event_listener::{Event, Listener as _};
use futures_lite::future::or;
use onceward_core::error::{reworded, stopped};
use onceward_core::{
    Backend, Error, ErrorKind, ProcessId, Reply, Result, TenantName, Uncertain, callback,
};
use onceward_engine::fs::{Directory, OsDirectory};
use onceward_engine::{Config, Engine, Identity, Pool, Sharing, TransactionLimits, spawn};

use super::calls::transaction_limits;
use super::host::Host;
use super::join::{Joiner, Role};
use super::link::{Link, Silence, closed};
use super::listener::{Listener, ServiceSlot};
use super::presence::Presence;
use super::socket::socket_error;
use super::turns::TABLE_THREADS_MAX;
use super::wire::PATIENCE;
use crate::base::executor::{block_on, delay};
use crate::base::telemetry;

/// How often it tries while the store changes hands. That takes moments, so later tries are rarer.
const QUICK_RETRY: Duration = Duration::from_millis(2);
const SLOW_RETRY: Duration = Duration::from_millis(100);
/// How often a host looks at its engine, and at the locks of processes that are not connected.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

const THREAD_NAME: &str = "onceward-process";

/// Dropping it closes it.
pub(crate) struct Member(pub(super) Arc<MemberState>);

pub(super) struct MemberState {
    pub(super) link: Link,
    pub(super) identity: Identity,
    pub(super) limits: TransactionLimits,
    /// What the host last said.
    pub(super) encrypts: AtomicBool,
    pub(super) host_changes: AtomicU64,
    /// A guest's threads for awaited reads of tables, and for awaited closures.
    pub(super) table_threads: [Pool<TenantName>; 2],
    process: ProcessId,
    is_closing: AtomicBool,
    closed: OnceLock<Result<()>>,
    /// Tells of a change to either of those.
    closing_changed: Event,
}

fn pause_after(waited: Duration) -> Duration {
    (waited / 50).clamp(QUICK_RETRY, SLOW_RETRY)
}

impl Member {
    pub(crate) fn join(
        directory: OsDirectory,
        config: Config,
        write_bytes_max: u64,
        service: ServiceSlot,
    ) -> Result<Self> {
        let io_error = |error| socket_error("connect to", directory.path(), error);
        directory.file_system().check_exclusive(directory.path())?;
        // A takeover must find the directory also after the working directory has changed.
        let absolute = directory.clone().made_absolute().map_err(io_error)?;
        let config = Config { sharing: Sharing::Shared, ..config };
        let mut joiner = Joiner { directory: absolute, config, write_bytes_max, service };
        let link = Link::new(joiner.guest_settings().message_bytes_max()).map_err(io_error)?;
        let (role, presence) = join_first(&joiner)?;
        let welcome = role.welcome();
        if let Role::Host(host, _) = &role {
            link.hosted.get_or_init(|| host.engine.clone());
        }
        let state = Arc::new(MemberState {
            link,
            identity: welcome.identity,
            limits: transaction_limits(joiner.config.transaction_bytes_max),
            encrypts: welcome.encrypts.into(),
            host_changes: 0.into(),
            table_threads: [(); 2].map(|()| Pool::new(TABLE_THREADS_MAX)),
            process: presence.process,
            is_closing: false.into(),
            closed: OnceLock::new(),
            closing_changed: Event::new(),
        });
        let own_state = state.clone();
        spawn(THREAD_NAME, move || {
            let run = std::panic::AssertUnwindSafe(|| own_state.run(role, &mut joiner, presence));
            let closed = std::panic::catch_unwind(run).unwrap_or_else(|panic| {
                let cause = callback::panic_message(&*panic);
                let error =
                    Error::new(ErrorKind::Io, format!("the store's thread panicked: {cause}"));
                own_state.link.refuse(stopped(error.clone()));
                Err(error)
            });
            own_state.closed.get_or_init(|| closed);
            callback::contain(|| _ = own_state.closing_changed.notify(usize::MAX));
        })?;
        Ok(Self(state))
    }

    pub(crate) fn process(&self) -> ProcessId {
        self.0.process
    }

    /// Where its engine is, once it hosts.
    pub(crate) fn hosted(&self) -> Arc<OnceLock<Arc<Engine>>> {
        self.0.link.hosted.clone()
    }

    /// Resolves once its writes are answered, and it has let go of its locks.
    pub(super) fn begin_close(&self) -> Reply<()> {
        let state = self.0.clone();
        let was_closing = state.is_closing.swap(true, SeqCst);
        state.link.begin_close();
        state.closing_changed.notify(usize::MAX);
        Box::pin(async move {
            loop {
                let changed = state.closing_changed.listen();
                match state.closed.get() {
                    Some(_) if was_closing => return Ok(()),
                    Some(closed) => return closed.clone(),
                    None => changed.await,
                }
            }
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let closed = self.begin_close();
        // A waker or the member's own thread may drop the last handle, and would then wait for itself.
        if !callback::is_running() && std::thread::current().name() != Some(THREAD_NAME) {
            drop(block_on(closed));
        }
    }
}

/// Tries until it has a role, or has waited for too long.
fn join_first(joiner: &Joiner) -> Result<(Role, Presence)> {
    let (began, patience) = (Instant::now(), joiner.config.lock_wait.max(PATIENCE));
    loop {
        let mut presence = None;
        let error = match joiner.try_join(&mut presence) {
            Ok(role) => return Ok((role, presence.expect("a process with a role is present"))),
            Err(error) if matches!(error.kind(), ErrorKind::Locked | ErrorKind::Unavailable) => {
                error
            }
            Err(error) => return Err(error),
        };
        drop(presence);
        if began.elapsed() >= patience {
            let holder = joiner.directory.holder().map(|pid| format!(" (process {pid})"));
            let message = format!(
                "{error}{}, and this process could not join it within {patience:?}. Every process \
                 must open the store with multi_process(true)",
                holder.unwrap_or_default()
            );
            return Err(reworded(error, message));
        }
        std::thread::sleep(pause_after(began.elapsed()));
    }
}

impl MemberState {
    fn is_done(&self) -> bool {
        self.is_closing.load(SeqCst) && self.link.is_settled()
    }

    fn run(&self, mut role: Role, joiner: &mut Joiner, presence: Presence) -> Result<()> {
        let (mut presence, mut silence) = (Some(presence), Silence::new());
        loop {
            joiner.follow(role.welcome());
            let (connection, last_host) = match role {
                Role::Guest(connection, welcome) => (connection, welcome.host),
                Role::Host(host, listener) => return self.host(&host, listener, joiner),
            };
            self.link.exchange(connection, &mut silence, || self.is_done());
            role = match self.join_again(joiner, &mut presence, &mut silence) {
                Ok(Some(role)) => role,
                Ok(None) => return self.leave(),
                Err(error) => {
                    telemetry::connection_failed(&error);
                    self.link.refuse(stopped(error.clone()));
                    return Err(error);
                }
            };
            let welcome = role.welcome();
            self.encrypts.store(welcome.encrypts, SeqCst);
            if welcome.host != last_host {
                self.host_changes.fetch_add(1, SeqCst);
                telemetry::host_changed(welcome.host, welcome.host == self.process);
            }
        }
    }

    /// `None` if the store is closed first. It fails only if the store is gone.
    fn join_again(
        &self,
        joiner: &Joiner,
        presence: &mut Option<Presence>,
        silence: &mut Silence,
    ) -> Result<Option<Role>> {
        let began = Instant::now();
        while !self.is_done() {
            // A host would take this process for dead, and may have ended its claims already.
            if !presence.as_ref().is_some_and(Presence::is_in_place) {
                let message =
                    format!("the store at {:?} was moved, removed or replaced", joiner.path());
                return Err(Error::new(ErrorKind::NotAStore, message));
            }
            let error = match joiner.try_join(presence) {
                Ok(role) => return Ok(Some(role)),
                Err(error) if error.kind() == ErrorKind::NotAStore => return Err(error),
                Err(error) => error,
            };
            self.link.note_silence(silence, &error);
            // An opening that has failed is costly to repeat.
            let is_held = error.kind() == ErrorKind::Locked;
            std::thread::sleep(if is_held { pause_after(began.elapsed()) } else { 5 * SLOW_RETRY });
        }
        Ok(None)
    }

    fn leave(&self) -> Result<()> {
        if !self.link.refuse(closed()) {
            return Ok(());
        }
        let message = "the store closed before a host had answered all its writes";
        Err(Error::new(ErrorKind::Unavailable, message).uncertain())
    }

    /// Hosts until the store is closed, or its engine stops after a fault.
    fn host(&self, host: &Host, listener: Listener, joiner: &Joiner) -> Result<()> {
        block_on(self.link.become_host(&host.engine));
        loop {
            let (closing, left) = (self.closing_changed.listen(), host.guest_left.listen());
            if self.is_closing.load(SeqCst) || host.engine.check().is_err() {
                break;
            }
            host.end_claims_of_the_dead();
            block_on(or(or(closing, left), delay(WATCH_INTERVAL)));
        }
        // The socket goes before the lock, or it could be the next host's.
        drop(listener);
        let closed = block_on(host.engine.close());
        // After a fault its handlers may still be at work, and must keep their claims.
        let has_claims = || joiner.service.get().is_some_and(|service| service.has_open_claims());
        while !self.is_closing.load(SeqCst) && has_claims() {
            self.closing_changed.listen().wait_timeout(WATCH_INTERVAL);
        }
        closed
    }
}
