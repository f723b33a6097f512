//! Runs the real store on a simulated disk, on one thread, and checks it against the model.
//!
//! Calls are submitted, left in flight, answered or cancelled, while background work, clock
//! steps, faults and crashes fall between them. All choices come from one [`Dice`].

mod batches;
mod calls;
mod history;
mod lifecycle;
mod neighbour;
mod wall_clock;

use std::sync::Arc;

use calls::{Call, Holder};
use history::History;
use onceward::{Claim, ErrorKind, Status, Store, Tenant};
use onceward_engine::{Durability, Task};
use wall_clock::Leads;

use crate::SimClock;
use crate::dice::Dice;
use crate::disk::{Fault, SimDisk};

/// One is a prefix of the other, and keys are chosen so that a careless join would collide.
const TENANTS: [&str; 2] = ["a", "ab"];

/// Where faults come from.
#[derive(Clone, Copy, Debug)]
pub enum Faults {
    /// Anywhere and again and again, also during creation and recovery.
    Random,
    /// The same, and the store always answers successes before their sync. Otherwise a fifth of
    /// the seeds do.
    RandomWithClaimsSynced,
    /// None but the workload's own crashes, which fall between operations.
    None,
    /// As `None`, and this fault at this I/O operation.
    At(u64, Fault),
}

impl Faults {
    fn are_random(self) -> bool {
        matches!(self, Self::Random | Self::RandomWithClaimsSynced)
    }
}

/// What a run went through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Report {
    pub power_cuts: u64,
    pub kills: u64,
    /// Successes that were answered before their sync, and that a power cut put in doubt.
    pub successes_lost: u64,
    pub faults: u64,
    pub failed_openings: u64,
    pub answers: u64,
    pub transactions: u64,
    pub refusals: u64,
    pub checkpoints: u64,
    pub sweeps_that_freed: u64,
    /// How often an erased result was looked for in the files after its pass.
    pub erasures_checked: u64,
    /// Calls of a neighbour that writes many rows and large claims, refused by a full disk.
    pub neighbour_refusals: u64,
    /// How often the journal's ring went round within one opening.
    pub laps: u64,
    pub io_operations: u64,
    pub trace: u64,
}

impl std::ops::AddAssign for Report {
    fn add_assign(&mut self, other: Self) {
        self.power_cuts += other.power_cuts;
        self.kills += other.kills;
        self.successes_lost += other.successes_lost;
        self.faults += other.faults;
        self.failed_openings += other.failed_openings;
        self.answers += other.answers;
        self.transactions += other.transactions;
        self.refusals += other.refusals;
        self.checkpoints += other.checkpoints;
        self.sweeps_that_freed += other.sweeps_that_freed;
        self.erasures_checked += other.erasures_checked;
        self.neighbour_refusals += other.neighbour_refusals;
        self.laps += other.laps;
        self.io_operations += other.io_operations;
        self.trace ^= other.trace;
    }
}

/// What is fixed for a run.
#[derive(Clone, Copy, Debug)]
struct Shape {
    keys: usize,
    colliding_hashes: bool,
    durability: Durability,
    /// The most keys that each tenant may hold.
    quota: Option<u64>,
    disk_fills: bool,
    crash_one_in: usize,
    ring_sectors: u64,
    /// Leaves most checkpoints to a full journal.
    lazy_checkpoints: bool,
}

struct Sim {
    dice: Dice,
    faults: Faults,
    shape: Shape,
    disk: SimDisk,
    clock: Arc<SimClock>,
    leads: Leads,
    store: Option<Store>,
    keys: Vec<History>,
    holders: Vec<Holder>,
    neighbours_claims: Vec<Claim>,
    calls: Vec<Call>,
    /// The model cannot follow a write that a full disk refuses to an owner, so the process then ends.
    has_refused_owner: bool,
    serial: u64,
    /// The disk's count of faults when the store was opened.
    faults_at_open: u64,
    report: Report,
}

/// Runs `steps` steps from a seed. A failure says how to replay it.
pub fn run_seed(seed: u64, steps: usize, faults: Faults) -> Report {
    let flags = match faults {
        Faults::Random => String::new(),
        Faults::RandomWithClaimsSynced => " --claims-synced".into(),
        Faults::None => " --no-faults".into(),
        Faults::At(operation, Fault::Halt) => format!(" --halt-at {operation}"),
        Faults::At(operation, Fault::Fail) => format!(" --fail-at {operation}"),
    };
    let command = "cargo simulate";
    let _hint = crate::support::OnPanic(format!(
        "seed {seed} failed. Replay it with:\n  {command} --seed {seed} --steps {steps}{flags}"
    ));
    run(Dice::seeded(seed), steps, faults)
}

/// Runs until the steps or the dice are spent, and panics on a broken guarantee.
pub fn run(mut dice: Dice, steps: usize, faults: Faults) -> Report {
    let random = faults.are_random();
    let shape = Shape {
        keys: dice.pick(&[4, 12, 40]),
        colliding_hashes: dice.one_in(2),
        durability: match (dice.below(5), faults) {
            (_, Faults::RandomWithClaimsSynced) | (0, _) => Durability::ClaimsSynced,
            (4, _) => Durability::Relaxed(std::time::Duration::from_secs(1)),
            _ => Durability::Synced,
        },
        quota: dice.one_in(6).then_some(3),
        disk_fills: dice.one_in(6) && random,
        crash_one_in: if random { dice.pick(&[15, 60, 200, 600]) } else { 300 },
        ring_sectors: dice.pick(&[12, 12, 32]),
        lazy_checkpoints: dice.one_in(3),
    };
    let mut sim = Sim {
        disk: SimDisk::new(dice.below(1 << 16) as u64),
        dice,
        faults,
        shape,
        clock: Arc::default(),
        leads: Leads::opened_with(0),
        store: None,
        keys: (0..shape.keys).map(|_| History::default()).collect(),
        holders: Vec::new(),
        neighbours_claims: Vec::new(),
        calls: Vec::new(),
        has_refused_owner: false,
        serial: 0,
        faults_at_open: 0,
        report: Report::default(),
    };
    sim.disk.halt_on_failed_lookup();
    if let Faults::At(operation, fault) = faults {
        sim.disk.plan(operation, fault);
    }
    sim.reopen(false);
    for _ in 0..steps {
        if sim.dice.is_spent() {
            break;
        }
        sim.step();
    }
    sim.finish();
    Report {
        io_operations: sim.disk.operations(),
        faults: sim.disk.faults(),
        trace: sim.disk.trace(),
        ..sim.report
    }
}

impl Sim {
    fn store(&self) -> &Store {
        self.store.as_ref().expect("open between steps")
    }

    fn tenant(&self, key: usize) -> Tenant {
        self.store().tenant(TENANTS[key % 2]).expect("a valid name")
    }

    fn key_name(key: usize) -> String {
        format!("{}{}", ["b", ""][key % 2], key / 2)
    }

    fn background(&mut self, task: Task) -> bool {
        let stepped = onceward::internal::engine(self.store()).and_then(|engine| engine.run(task));
        stepped.map_err(|error| self.expect_fault(&error)).is_ok()
    }

    fn expect_fault(&self, error: &onceward::Error) {
        assert!(self.disk.faults() > self.faults_at_open, "an error without a fault: {error:?}");
        let is_refusal = self.store.is_some() && !error.store_stopped();
        assert!(
            error.kind() != ErrorKind::StorageFull || is_refusal,
            "too small a reserve: {error:?}"
        );
    }

    fn step(&mut self) {
        if self.dice.one_in(self.shape.crash_one_in) {
            return self.crash();
        }
        match self.dice.below(100) {
            0..20 => self.start_claim(),
            20..22 => self.claim_many(),
            22..24 => self.start_atomic(),
            24..44 => self.start_deed(),
            44 => self.complete_many(),
            45 => self.forget(),
            46 => self.erase(),
            47 | 48 if self.shape.disk_fills => self.neighbour_writes(),
            47..52 => self.start_read(),
            52..54 => self.cancel_call(),
            54..55 => self.resolve(),
            55 | 56 => _ = self.background(Task::Clean),
            57..68 => self.collect_answers(),
            68..82 => {
                self.background(Task::Flush);
                self.collect_answers();
            }
            82..86 => _ = self.background(Task::Deferred),
            86..92 if self.shape.lazy_checkpoints && !self.dice.one_in(8) => self.start_claim(),
            86..89 => _ = self.background(Task::Checkpoint),
            89..92 => self.sweep(),
            92..94 => self.seal(),
            94..98 => self.move_clock(),
            _ => self.meddle(),
        }
        let health = self.store().health().blocking();
        if self.has_refused_owner {
            self.crash();
        } else if self.disk.is_halted() || health.is_err_and(|error| error.store_stopped()) {
            // Callers carry on for a moment, as they would.
            self.start_deed();
            self.crash();
        }
    }

    fn sweep(&mut self) {
        let keys = |sim: &Self| sim.store().stats().blocking().map_or(0, |stats| stats.usage.keys);
        let before = keys(self);
        if self.background(Task::Sweep) {
            self.leads.note_saved();
            self.check_erasures();
        }
        self.report.sweeps_that_freed += u64::from(keys(self) < before);
    }

    fn check_erasures(&mut self) {
        let pending = self.store().stats().blocking().map(|stats| stats.pending_erasures);
        // In relaxed mode the ring can hold a lost write, which nothing has erased.
        if pending.ok() != Some(0) || matches!(self.shape.durability, Durability::Relaxed(_)) {
            return;
        }
        let now = self.clock.truth.now();
        for history in self.keys.iter_mut().filter(|it| it.status(now) == Some(Status::Erased)) {
            let Some(result) = history.erased.take() else { continue };
            assert!(!self.disk.has_in_records(&result[..8]), "an erased result is on the disk");
            self.report.erasures_checked += 1;
        }
    }

    fn seal(&mut self) {
        if self.background(Task::Seal) {
            self.keys.iter_mut().for_each(History::note_synced);
        }
    }

    fn move_clock(&mut self) {
        // The model takes each call at the time of its submission.
        self.background(Task::Deferred);
        if self.dice.one_in(5) {
            self.step_wall_clock();
        }
        self.clock
            .truth
            .advance(std::time::Duration::from_secs(self.dice.pick(&[1, 4, 5, 30, 60, 300])));
    }

    fn meddle(&mut self) {
        if self.shape.disk_fills {
            self.disk.set_free_bytes(self.dice.pick(&[None, Some(0), Some(16 << 10)]));
        }
        if self.dice.one_in(self.shape.crash_one_in.div_ceil(40)) {
            self.plan_fault(60);
        }
    }

    fn plan_fault(&mut self, within_operations: usize) {
        if self.faults.are_random() {
            self.disk.plan(
                self.dice.below(within_operations) as u64,
                self.dice.pick(&[Fault::Halt, Fault::Fail]),
            );
        }
    }
}
