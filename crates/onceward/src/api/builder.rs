use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use onceward_core::error::reworded;
use onceward_core::{
    Backend, Clock, EncryptionMark, ErrorKind, ManualClock, ProcessId, Result, Span, SystemClock,
    random_u64,
};
use onceward_engine::fs::{Directory, MemoryDirectory, OsDirectory};
use onceward_engine::{Config, Engine, Opening, Threads};

use crate::api::open;
use crate::api::store::Store;
use crate::base::downstream::DownstreamKeys;
use crate::base::limits::Limits;
use crate::base::policy::{Quota, Terms};
use crate::codec::encryption::{Encryption, Keyring};
use crate::state::store::{Settings, StoreState};
use crate::tables::cancelled::outlast_cancelled_jobs;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// With less, a full disk could refuse even the small result of an admitted claim.
const RESERVE_BYTES_MIN: u64 = 256 << 10;

/// When an embedded store answers a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// Once the write is on the disk.
    #[default]
    Synced,
    /// The same, except that a success is answered once the operating system has it. A request then
    /// waits for one sync, and not for two. The success is synced with the next claim, or within
    /// 5 ms plus the time of two syncs.
    ///
    /// This survives a crash of the process, `kill -9` included. A power cut or a kernel crash can
    /// lose the successes of that moment. **Their keys are then in doubt, although their clients
    /// were answered.** They are never new, so no work runs twice without a warning.
    ///
    /// Failures, steps, recovery points, commits with table rows and operators' writes are always
    /// synced. So is the success of a claim that took over, resumes or stores a request, because a
    /// later attempt could overturn it.
    ClaimsSynced,
    /// Once the operating system has the write. The disk is synced at the given interval.
    ///
    /// This survives a crash of the process, `kill -9` included. A power cut or a kernel crash
    /// can lose the writes of the last interval, plus the time a sync takes: those keys are then
    /// new again, and **their work can run twice with no warning**.
    Relaxed(Duration),
}

/// The settings of a [`Store`]. They are checked when it opens, and none is stored on disk.
///
/// ```
/// use std::time::Duration;
/// use onceward::{ManualClock, Quota, Store};
///
/// let store = Store::builder()
///     .ttl(Duration::from_secs(3600))
///     .tenant_quota(Quota::new().keys(1_000_000))
///     .clock(ManualClock::new())
///     .in_memory()?;
/// assert_eq!(store.stats().blocking()?.usage.keys, 0);
/// # Ok::<(), onceward::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    ttl: Duration,
    pub(crate) abandoned_ttl: Option<Duration>,
    downstream_keys: DownstreamKeys,
    downstream_namespace: String,
    tenant_quota: Quota,
    pub(crate) store_quota: Quota,
    pub(crate) limits: Limits,
    durability: Durability,
    pub(crate) create: bool,
    lock_wait: Duration,
    admin_socket: bool,
    multi_process: bool,
    allows_network_file_system: bool,
    reserve_bytes: Option<u64>,
    pub(crate) background_sweep: bool,
    pub(crate) clock: Option<ManualClock>,
    pub(crate) timer: Timer,
    labels: bool,
    keyring: Option<Keyring>,
    /// `None` goes by whether there is a keyring.
    pub(crate) encryption_mark: Option<EncryptionMark>,
}

/// What steps wait on. It is real time, except in the simulator. A panic cannot leave a clock half
/// changed, so the builder stays unwind safe.
pub(crate) struct Timer(pub(crate) AssertUnwindSafe<Arc<dyn Clock>>);

impl Clone for Timer {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.clone()))
    }
}

impl std::fmt::Debug for Timer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Timer")
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            ttl: DAY,
            abandoned_ttl: None,
            downstream_keys: DownstreamKeys::default(),
            downstream_namespace: String::new(),
            tenant_quota: Quota::new(),
            store_quota: Quota::new(),
            limits: Limits::default(),
            durability: Durability::Synced,
            create: true,
            lock_wait: Duration::ZERO,
            admin_socket: false,
            multi_process: false,
            allows_network_file_system: false,
            reserve_bytes: None,
            background_sweep: true,
            clock: None,
            timer: Timer(AssertUnwindSafe(Arc::new(SystemClock))),
            labels: true,
            keyring: None,
            encryption_mark: None,
        }
    }
}

impl Builder {
    /// How long a result is kept, from its completion. The default is 24 hours.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// Lets a key in doubt expire after this long, or after its TTL if that is longer. **A retry
    /// then runs its work again.** By default such a key stays until it is settled.
    ///
    /// Each such expiry is logged, and counted in
    /// [`Stats::doubts_expired`](crate::Stats::doubts_expired). Redis expires keys by itself, so
    /// there neither happens.
    pub fn abandoned_ttl(self, abandoned_ttl: Duration) -> Self {
        Self { abandoned_ttl: Some(abandoned_ttl), ..self }
    }

    /// How the downstream keys of new keys are made. The default is [`DownstreamKeys::ByTtl`].
    pub fn downstream_keys(self, downstream_keys: DownstreamKeys) -> Self {
        Self { downstream_keys, ..self }
    }

    /// Sets this store's derived downstream keys apart from those of other services or environments
    /// that share an account at a gateway, and may see the same tenants, keys and requests.
    pub fn downstream_namespace(self, namespace: impl Into<String>) -> Self {
        Self { downstream_namespace: namespace.into(), ..self }
    }

    /// The quota of each tenant that has no [`Policy`](crate::Policy) of its own.
    pub fn tenant_quota(self, tenant_quota: Quota) -> Self {
        Self { tenant_quota, ..self }
    }

    /// A cap on all tenants together.
    pub fn store_quota(self, store_quota: Quota) -> Self {
        Self { store_quota, ..self }
    }

    /// The longest tenant name: 255 bytes by default, 4,096 at most.
    pub fn max_tenant_name_bytes(mut self, bytes: usize) -> Self {
        self.limits.tenant = bytes;
        self
    }

    /// The longest key: 1,024 bytes by default, 4,096 at most.
    pub fn max_key_bytes(mut self, bytes: usize) -> Self {
        self.limits.key = bytes;
        self
    }

    /// The largest result or recovery point: 1 MiB + 64 KiB by default, 64 MiB at most.
    pub fn max_result_bytes(mut self, bytes: usize) -> Self {
        self.limits.result = bytes;
        self
    }

    /// The most that one [`complete_with`](crate::Claim::complete_with) closure may write: 1 MiB
    /// by default, 64 MiB at most.
    pub fn max_transaction_bytes(mut self, bytes: usize) -> Self {
        self.limits.transaction = bytes;
        self
    }

    /// When an embedded store answers a write. The default is [`Durability::Synced`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Whether opening creates a store where there is none, as it does by default.
    ///
    /// Turn it off in production. A volume that comes up empty is then an error, where it would be
    /// a new store in which every retry runs again. On PostgreSQL the table must then exist. Redis
    /// cannot tell a missing store from an empty one, and refuses the setting.
    ///
    /// ```
    /// # use onceward::{ErrorKind, Store};
    /// # let empty_volume = tempfile::tempdir().unwrap();
    /// let refused = Store::builder().create(false).open(&empty_volume).unwrap_err();
    /// assert_eq!(refused.kind(), ErrorKind::NotAStore);
    /// ```
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// How long opening waits for another process to let go of the directory, as in a restart
    /// that overlaps the old process. By default it fails at once, or with
    /// [`multi_process`](Self::multi_process) after 10 seconds in which it could not join.
    pub fn lock_wait(self, lock_wait: Duration) -> Self {
        Self { lock_wait, ..self }
    }

    /// Whether the `onceward` tool can work on the store while it is open, through a Unix socket in
    /// its directory. Only the user who runs the service, and root, can connect. Off by default.
    ///
    /// On Windows it does nothing.
    pub fn admin_socket(self, admin_socket: bool) -> Self {
        Self { admin_socket, ..self }
    }

    /// Lets several processes on this machine have the store open at once, each with the whole API
    /// and all guarantees. Every one of them must set it. The tool can then reach the store too.
    ///
    /// The first is the *host*, and the others are its *guests*, which send their writes through a
    /// Unix socket in the directory. When the host closes or dies, a guest takes over, and calls
    /// wait meanwhile. A process keeps its claims for as long as it lives.
    ///
    /// - A guest's call gets [`Unavailable`](crate::ErrorKind::Unavailable) after 10 seconds without a
    ///   word from a host.
    /// - So does a guest's closure over the tables, if it runs for over 5 seconds or the host changes
    ///   meanwhile. Nothing is written then, and you may repeat the call.
    /// - A guest does not join a host that [syncs](Self::durability) less than it asks for.
    /// - The host's settings for the clock, the reserve and the sweep hold for all.
    ///
    /// ```
    /// use onceward::{Fingerprint, Outcome, Store};
    ///
    /// # let directory = tempfile::tempdir().unwrap();
    /// let open = || Store::builder().multi_process(true).open(&directory);
    /// let (old, new) = (open()?, open()?);
    /// let outcome = new.tenant("shop")?.claim("order-1", Fingerprint::of("pay")).blocking()?;
    /// let Outcome::Claimed(claim) = outcome else { panic!("the key is new") };
    ///
    /// old.close().blocking()?;
    /// claim.complete("receipt").blocking()?;
    /// assert!(!new.stats().blocking()?.is_guest);
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// On Windows, opening is then [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn multi_process(self, multi_process: bool) -> Self {
        Self { multi_process, ..self }
    }

    /// Accepts a directory on NFS, SMB, FUSE or a virtual machine's shared folder. The store's lock
    /// does not reach other hosts there, so you must see to it that only one host ever opens the
    /// directory. **Two that have it open damage the store, and run work twice.**
    pub fn allow_network_file_system(self) -> Self {
        Self { allows_network_file_system: true, ..self }
    }

    /// Disk space set aside so that open claims can complete when the disk is full. A quarter of
    /// it is kept for their results. The default is 16 MiB at the default limits. It grows for as long
    /// as large writes wait for their checkpoint. Less than 256 KiB counts as 256 KiB.
    pub fn disk_reserve_bytes(self, bytes: u64) -> Self {
        Self { reserve_bytes: Some(bytes.max(RESERVE_BYTES_MIN)), ..self }
    }

    /// Whether expired records are freed in the background, as they are by default. Keys expire
    /// on time either way, and [`Store::sweep`] frees them on request.
    pub fn background_sweep(self, background_sweep: bool) -> Self {
        Self { background_sweep, ..self }
    }

    /// Whether the HTTP layer labels each record with its method and path, and
    /// [`run`](crate::Tenant::run) with its operation, as they do by default. The tool shows labels.
    pub fn labels(self, labels: bool) -> Self {
        Self { labels, ..self }
    }

    /// Encrypts results, recovery points, stored requests, labels, fingerprints and table values
    /// before any backend gets them. What was stored in clear text stays readable.
    ///
    /// The store remembers this. From then on a process without keys can store nothing, until one
    /// calls [`stop_encrypting`](Self::stop_encrypting).
    ///
    /// Tenants, keys, sizes, times, and the names and keys of tables are not encrypted.
    ///
    /// ```
    /// use onceward::{ErrorKind, Fingerprint, Keyring, Outcome, Store};
    ///
    /// # let (directory, earlier, current) = (tempfile::tempdir().unwrap(), [1; 32], [2; 32]);
    /// let claim = |keyring| {
    ///     let store = Store::builder().encryption(keyring).open(&directory)?;
    ///     store.tenant("shop")?.claim("order-1", Fingerprint::of("pay")).blocking()
    /// };
    /// let Outcome::Claimed(first) = claim(Keyring::new(earlier))? else { panic!() };
    /// first.complete("card 4242").blocking()?;
    ///
    /// assert_eq!(claim(Keyring::new(current)).unwrap_err().kind(), ErrorKind::Encryption);
    /// let replay = claim(Keyring::new(current).retired(earlier))?;
    /// assert!(matches!(replay, Outcome::Completed(stored) if stored.bytes() == b"card 4242"));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    #[cfg(feature = "encryption")]
    pub fn encryption(self, keyring: Keyring) -> Self {
        Self { keyring: Some(keyring), ..self }
    }

    /// Has a store that encrypts take clear text again, for good. What is encrypted stays so, and
    /// keys that are given beside this only decrypt.
    pub fn stop_encrypting(self) -> Self {
        Self { encryption_mark: Some(EncryptionMark::Clear), ..self }
    }

    pub(crate) fn encryption_mark(&self) -> EncryptionMark {
        let by_keyring =
            if self.keyring.is_some() { EncryptionMark::Set } else { EncryptionMark::Leave };
        self.encryption_mark.unwrap_or(by_keyring)
    }

    /// Runs an embedded store's TTLs and leases on a clock that your test moves.
    pub fn clock(self, clock: ManualClock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Opens the store in `directory`, or creates both. It blocks while it recovers the store, or
    /// migrates one of an earlier format.
    ///
    /// # Errors
    /// [`Locked`], [`NotAStore`] and [`NewerFormat`] leave the directory untouched. Also
    /// [`Damaged`], [`InvalidInput`] for a setting, [`Unsupported`] for a
    /// [network file system](Self::allow_network_file_system), and faults of the disk.
    ///
    /// [`Locked`]: crate::ErrorKind::Locked
    /// [`NotAStore`]: crate::ErrorKind::NotAStore
    /// [`NewerFormat`]: crate::ErrorKind::NewerFormat
    /// [`Damaged`]: crate::ErrorKind::Damaged
    /// [`InvalidInput`]: crate::ErrorKind::InvalidInput
    /// [`Unsupported`]: crate::ErrorKind::Unsupported
    pub fn open(self, directory: impl AsRef<Path>) -> Result<Store> {
        let files = OsDirectory::new(directory.as_ref());
        let files = if self.allows_network_file_system { files.allow_network() } else { files };
        if self.multi_process {
            return open::join(&self, files);
        }
        let store = outlast_cancelled_jobs(|| self.open_in(&files, |_| {})).map_err(|error| {
            let hint = "To share it, open it in each process with multi_process(true)";
            match error.kind() {
                ErrorKind::Locked => reworded(error.clone(), format!("{error}. {hint}")),
                _ => error,
            }
        })?;
        if self.admin_socket {
            open::listen_for_the_tool(&store, directory.as_ref())?;
        }
        Ok(store)
    }

    /// A store that lives in memory and is gone when dropped, for tests. It runs the same engine.
    ///
    /// Each call does its work on the caller's thread, closures included, so it works under tokio's
    /// paused clock. Waiting for another owner, or in a close for open claims, still takes real time.
    pub fn in_memory(self) -> Result<Store> {
        let on_callers = |config: &mut Config| config.threads = Threads::Callers;
        self.create(true).open_in(&MemoryDirectory::default(), on_callers)
    }

    pub(crate) fn open_in(
        &self,
        directory: &dyn Directory,
        adjust: impl FnOnce(&mut Config),
    ) -> Result<Store> {
        self.settings()?;
        let mut config = self.engine_config()?;
        adjust(&mut config);
        let engine = Arc::new(Engine::open(directory, config)?);
        self.store_on(engine.clone(), OnceLock::from(engine).into(), random_process_id()?)
    }

    pub(crate) fn store_on(
        &self,
        backend: Arc<dyn Backend>,
        engine: Arc<OnceLock<Arc<Engine>>>,
        process: ProcessId,
    ) -> Result<Store> {
        let (settings, keys) = (self.settings()?, self.keys()?);
        Ok(Store(StoreState::new(backend, engine, process, settings, keys)?.into()))
    }

    pub(crate) fn keys(&self) -> Result<Encryption> {
        Encryption::new(self.keyring.clone(), self.encryption_mark())
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        self.limits.validate()?;
        let abandoned_ttl = self.abandoned_ttl.unwrap_or(Span::MAX.into());
        Ok(Settings {
            terms: Terms { ttl: Span::checked("TTL", self.ttl)?, quota: self.tenant_quota.0 },
            abandoned_ttl: Span::checked("TTL of keys in doubt", abandoned_ttl)?,
            downstream_keys: self.downstream_keys,
            namespace: self.downstream_namespace.clone(),
            has_labels: self.labels,
            limits: self.limits,
            timer: self.timer.0.clone(),
        })
    }

    pub(super) fn largest_write(&self) -> u64 {
        (self.limits.result + self.limits.transaction) as u64
    }

    pub(super) fn engine_config(&self) -> Result<Config> {
        let defaults = Config::default();
        let journal_bytes = defaults.journal_bytes.max(4 * self.largest_write());
        Ok(Config {
            durability: match self.durability {
                Durability::Synced => onceward_engine::Durability::Synced,
                Durability::ClaimsSynced => onceward_engine::Durability::ClaimsSynced,
                Durability::Relaxed(interval) => onceward_engine::Durability::Relaxed(
                    Span::checked("sync interval", interval)?.into(),
                ),
            },
            opening: if self.create { Opening::CreateIfMissing } else { Opening::Existing },
            lock_wait: self.lock_wait,
            journal_bytes,
            reserve_bytes: self.reserve_bytes.unwrap_or(journal_bytes / 3 * 4),
            transaction_bytes_max: self.limits.transaction,
            cap: self.store_quota.0,
            background_sweep: self.background_sweep,
            encryption_mark: self.encryption_mark(),
            keeps_doubts: self.abandoned_ttl.is_none(),
            clock: self.clock.clone().map_or(defaults.clock.clone(), |clock| Arc::new(clock)),
            ..defaults
        })
    }
}

pub(super) fn random_process_id() -> Result<ProcessId> {
    random_u64().map(ProcessId)
}
