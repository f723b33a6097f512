use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::pin::Pin;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Context, Wake};
use std::time::{Duration, Instant};

use onceward::{Builder, Outcome, Result, Store, Tenant, internal};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, fingerprint, small_config};
use tempfile::TempDir;

pub const HOUR: Duration = Duration::from_secs(3600);

/// On a real disk, which the system's temporary directory may not be.
pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A store whose directory is removed when the test's thread ends.
pub fn embedded(builder: Builder) -> Store {
    thread_local!(static DIRECTORIES: RefCell<Vec<TempDir>> = RefCell::default());
    let directory = scratch();
    let store = builder.open(&directory).unwrap();
    DIRECTORIES.with_borrow_mut(|directories| directories.push(directory));
    store
}

pub fn in_memory(builder: Builder) -> Store {
    builder.in_memory().unwrap()
}

/// A small store with its own threads.
pub fn on_simulated_disk(disk: &SimDisk) -> Result<Store> {
    internal::open_in(&Store::builder(), disk, small_config)
}

pub fn claim(tenant: &Tenant, key: impl AsRef<[u8]>) -> Result<Outcome> {
    tenant.claim(key, fingerprint()).blocking()
}

#[track_caller]
pub fn complete(tenant: &Tenant, key: impl AsRef<[u8]>, result: impl AsRef<[u8]>) {
    claimed(claim(tenant, key)).complete(result).blocking().unwrap();
}

#[track_caller]
pub fn result_of(tenant: &Tenant, key: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    tenant.get(key).blocking().unwrap().and_then(|record| record.result().map(Vec::from))
}

/// The record as a release of format 1 would have stored it.
pub fn as_format_1(record: onceward::Record) -> onceward::Record {
    let mut snapshot = internal::Snapshot::from(record);
    snapshot.0.version.token = snapshot.0.version.token.as_format_1();
    snapshot.into()
}

/// Completes numbered keys, many at a time.
pub fn fill(tenant: &Tenant, keys: std::ops::Range<u64>, result: &[u8]) {
    for first in keys.clone().step_by(2000) {
        let start = |key: u64| tenant.claim(key.to_be_bytes(), fingerprint()).into_future();
        let claims = together((first..keys.end.min(first + 2000)).map(start));
        together(claims.into_iter().map(|outcome| claimed(outcome).complete(result).into_future()))
            .into_iter()
            .for_each(Result::unwrap);
    }
}

/// Starts all before it waits for any.
pub fn together<F: Future + Unpin>(futures: impl Iterator<Item = F>) -> Vec<F::Output> {
    let started: Vec<_> =
        futures.map(|mut future| (onceward_testkit::poll_once(&mut future), future)).collect();
    let finish = |(polled, future)| match polled {
        std::task::Poll::Ready(output) => output,
        std::task::Poll::Pending => internal::block_on(future),
    };
    started.into_iter().map(finish).collect()
}

/// Counts how often a future is woken.
#[derive(Default)]
pub struct Wakes(AtomicU32);

impl Wakes {
    #[track_caller]
    pub fn of_pending(future: &mut (impl Future + Unpin)) -> Arc<Self> {
        let wakes = Arc::<Self>::default();
        let waker = wakes.clone().into();
        assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
        wakes
    }

    pub fn count(&self) -> u32 {
        self.0.load(SeqCst)
    }
}

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A count that a long run can raise through the environment.
pub fn rounds(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().unwrap())
}

pub fn files_in(directory: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let entries = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap());
    entries
        .map(|entry| {
            (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())
        })
        .collect()
}

/// A child that gets `kill -9` when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(std::process::Stdio::piped()).spawn().unwrap())
    }

    /// Starts a service, and returns it with its address and the lines that it prints after that.
    pub fn serve(
        command: &mut Command,
    ) -> (Self, std::net::SocketAddr, impl Iterator<Item = String> + use<>) {
        use std::io::BufRead;
        let mut process = Self::start(command);
        let mut lines = std::io::BufReader::new(process.0.stdout.take().unwrap())
            .lines()
            .map_while(|it| it.ok());
        let address = lines.next().unwrap().strip_prefix("listening on ").unwrap().parse().unwrap();
        (process, address, lines)
    }

    /// Has it shut down in good order.
    pub fn terminate(mut self) {
        use rustix::process::{Pid, Signal, kill_process};
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        assert!(self.0.wait().unwrap().success());
    }

    /// Kills it once it has printed `count` lines, and returns all that it printed.
    pub fn kill_after_lines(mut self, count: usize) -> Vec<String> {
        use std::io::BufRead;
        let mut lines = std::io::BufReader::new(self.0.stdout.take().unwrap())
            .lines()
            .map(|line| line.unwrap());
        let mut printed: Vec<_> = lines.by_ref().take(count).collect();
        assert_eq!(printed.len(), count, "it ended by itself");
        drop(self);
        printed.extend(lines);
        printed
    }
}

/// Runs the operator's tool.
pub fn tool<const N: usize>(arguments: [&dyn AsRef<OsStr>; N]) -> ToolRun {
    tool_with(arguments.into_iter().map(AsRef::as_ref))
}

pub fn tool_with<'a>(arguments: impl Iterator<Item = &'a OsStr>) -> ToolRun {
    let output = Command::new(env!("CARGO_BIN_EXE_tool")).args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    ToolRun {
        code: output.status.code().unwrap(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

#[derive(Debug)]
pub struct ToolRun {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl ToolRun {
    /// Each line of a run that must have succeeded.
    #[track_caller]
    pub fn json(&self) -> Vec<serde_json::Value> {
        assert_eq!(self.code, 0, "{self:?}");
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_failed(&self, code: i32, cause: &str) {
        assert!(self.code == code && self.err.contains(cause), "{self:?}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
