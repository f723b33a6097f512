//! Real processes that share a store, while they are closed, killed and stopped at random.
//!
//! A seed fixes what is done to them, and not how they are scheduled. So it does not replay a run exactly.

pub mod member;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant, SystemTime};

use onceward::{Status, Store};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::conformance::records::all_pages;
use crate::ledger::audit;

const PROCESSES: usize = 3;
const PATIENCE: Duration = Duration::from_secs(60);

/// A line of a member's output.
#[derive(Debug, Serialize, Deserialize)]
enum Event {
    Opened,
    Hosts,
    Owns { key: u64, attempt: u32, at: Duration },
    Answered { key: u64, result: String },
    Transferred { number: u64, was_made: bool },
    ClosureRefused,
    Fault(String),
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().expect("a clock after 1970")
}

/// What happened in a run.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Counts {
    pub closes: u64,
    pub kills: u64,
    pub stops: u64,
    pub claims: u64,
    pub takeovers: u64,
    pub answers: u64,
    pub transfers: u64,
    pub closures_refused: u64,
}

/// What the members have said. They are numbered in the order of their starts.
#[derive(Default)]
struct History {
    counts: Counts,
    opened: BTreeSet<usize>,
    hosts: Vec<usize>,
    killed_at: BTreeMap<usize, Duration>,
    owners: BTreeMap<(u64, u32), (usize, Duration)>,
    results: BTreeMap<u64, String>,
    transfers: BTreeMap<u64, bool>,
    faults: Vec<String>,
}

impl History {
    fn add(&mut self, member: usize, event: Event) {
        match event {
            Event::Opened => _ = self.opened.insert(member),
            Event::Hosts => self.hosts.push(member),
            Event::Owns { key, attempt, at } => {
                self.counts.claims += 1;
                self.counts.takeovers += u64::from(attempt > 1);
                let other = self.owners.insert((key, attempt), (member, at));
                self.faults.extend(other.map(|_| format!("key {key} has two owners")));
            }
            Event::Answered { key, result } => {
                self.counts.answers += 1;
                let other = self.results.insert(key, result.clone()).filter(|it| *it != result);
                self.faults.extend(other.map(|_| format!("key {key} has two answers")));
            }
            Event::Transferred { number, was_made } => {
                self.counts.transfers += u64::from(was_made);
                let was_made_before = self.transfers.entry(number).or_default();
                if std::mem::replace(was_made_before, *was_made_before || was_made) && was_made {
                    self.faults.push(format!("transfer {number} was made twice"));
                }
            }
            Event::ClosureRefused => self.counts.closures_refused += 1,
            Event::Fault(fault) => self.faults.push(fault),
        }
    }

    /// An owner never gives its claim up, so a later attempt must follow its death.
    fn check_owners(&self) {
        let later_ones = self.owners.iter().skip(1);
        for ((&(key, _), (owner, _)), (&(next_key, _), (_, taken_at))) in
            self.owners.iter().zip(later_ones)
        {
            let was_dead = self.killed_at.get(owner).is_some_and(|killed_at| killed_at <= taken_at);
            assert!(key != next_key || was_dead, "key {key} was taken from a live process");
        }
    }

    fn check_store(&self, directory: &Path) {
        let store = Store::open(directory).expect("the store opens");
        let [shop, bank] = ["shop", "bank"].map(|name| store.tenant(name).expect("a short name"));
        let records = all_pages(|after| shop.export(after));
        for (key, result) in &self.results {
            let stored = records.get(&("shop".into(), key.to_string().into()));
            assert_eq!(stored.and_then(|it| it.result()), Some(result.as_bytes()), "key {key}");
        }
        audit(&bank, &Vec::from_iter(self.transfers.keys().copied()));
    }
}

/// It is killed when dropped.
struct Member {
    number: usize,
    child: Child,
    reader: Option<JoinHandle<()>>,
}

impl Member {
    fn start(number: usize, directory: &Path, history: &Arc<Mutex<History>>) -> Self {
        let mut command = Command::new(std::env::current_exe().expect("this program"));
        command.arg("--member-of").arg(directory).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut child, history) = (command.spawn().expect("a process"), history.clone());
        let lines =
            BufReader::new(child.stdout.take().expect("piped")).lines().map_while(Result::ok);
        let events = lines.filter_map(|line| serde_json::from_str(&line).ok());
        let reader =
            std::thread::spawn(move || events.for_each(|it| history.lock().add(number, it)));
        Self { number, child, reader: Some(reader) }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("it is our child");
    }

    fn close(mut self) {
        drop(self.child.stdin.take());
        wait_until("a process does not close", || {
            self.child.try_wait().expect("our child").is_some()
        });
        assert!(self.child.wait().expect("our child").success(), "a process has failed");
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait(), self.reader.take().map(JoinHandle::join));
    }
}

fn wait_until(failure: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "{failure}");
        sleep(Duration::from_millis(2));
    }
}

/// Says how to run the seed again, if it has failed.
struct Reminder(u64, u64);

impl Drop for Reminder {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("to repeat: cargo simulate --seed {} --host-changes {}", self.0, self.1);
        }
    }
}

/// Must be called by the program `simulate`, which it starts again for each member.
pub fn run(seed: u64, host_changes: u64) -> Counts {
    let (_reminder, mut rng) = (Reminder(seed, host_changes), fastrand::Rng::with_seed(seed));
    let program = std::env::current_exe().expect("this program");
    let directory = tempfile::tempdir_in(program.parent().expect("its folder")).expect("a folder");
    let (history, mut numbers) = (Arc::<Mutex<History>>::default(), 0..);
    let mut start = || Member::start(numbers.next().expect("endless"), directory.path(), &history);
    let mut members = Vec::from_iter((0..PROCESSES).map(|_| start()));
    let host_among = |members: &[Member]| {
        let History { hosts, faults, .. } = &*history.lock();
        assert!(faults.is_empty(), "{}", faults[0]);
        members.iter().position(|member| hosts.contains(&member.number))
    };
    while history.lock().hosts.len() as u64 <= host_changes {
        // Now and then the next blow falls while the store is still changing hands.
        if rng.u8(..4) > 0 {
            wait_until("nobody hosts", || host_among(&members).is_some());
        }
        sleep(Duration::from_millis(rng.u64(..60)));
        let victim =
            host_among(&members).filter(|_| rng.u8(..3) > 0).unwrap_or(rng.usize(..PROCESSES));
        let (is_stopped, ending) = (rng.u8(..4) == 0, rng.u8(..5));
        if is_stopped {
            members[victim].signal(Signal::STOP);
            history.lock().counts.stops += 1;
            sleep(Duration::from_millis(rng.u64(..200)));
        }
        match ending {
            0..3 => {
                let mut history = history.lock();
                history.killed_at.insert(members[victim].number, now());
                history.counts.kills += 1;
                drop(history);
                drop(members.swap_remove(victim));
            }
            _ if is_stopped => members[victim].signal(Signal::CONT),
            _ => {
                members.swap_remove(victim).close();
                history.lock().counts.closes += 1;
            }
        }
        members.resize_with(PROCESSES, &mut start);
    }
    let last = members.pop().expect("there are several");
    members.into_iter().for_each(Member::close);
    wait_until("a process does not open", || history.lock().opened.contains(&last.number));
    check_that_the_dead_own_nothing(directory.path(), last);
    let mut history = history.lock();
    assert!(history.faults.is_empty(), "{}", history.faults[0]);
    history.check_owners();
    history.check_store(directory.path());
    std::mem::take(&mut history.counts)
}

/// Kills the last member once it is a guest, so that no recovery ends its claims for the host.
fn check_that_the_dead_own_nothing(directory: &Path, last: Member) {
    let store = Store::builder().multi_process(true).open(directory).expect("the store opens");
    last.close();
    let history = Arc::<Mutex<History>>::default();
    let guest = Member::start(0, directory, &history);
    wait_until("a guest gets no claim", || history.lock().counts.claims > 20);
    drop(guest);
    let began = Instant::now();
    let open = || all_pages(|after| store.unfinished(Duration::ZERO, after)).into_values();
    while open().any(|record| record.status() == Status::InProgress) {
        assert!(began.elapsed() < PATIENCE / 6, "a dead process keeps its claims");
        sleep(Duration::from_millis(10));
    }
}
