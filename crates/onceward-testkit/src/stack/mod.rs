//! Runs a whole service on a simulated disk, against a gateway that deduplicates.
//!
//! Requests go through the HTTP layer, a webhook, `Tenant::run` or `run_many`, and a reconciler
//! finishes some. Between their steps fall time-outs inside and outside, cancellations, panics,
//! closes and power cuts. Between its lives the store is restored, emptied or left for months. All
//! choices come from one seed, and so do their weights.

mod handler;
mod service;
mod witness;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use handler::{Luck, Shape};
use onceward::{Keyring, ManualClock, Status, Store, Work, internal};
use onceward_core::{BoxFuture, Clock, Span, Timestamp};
use onceward_engine::{Task, Threads};
use service::{Design, ERRORS, Ending, Front, Script, Service};
use tokio::task::JoinHandle;
pub use witness::Counts;

use crate::damage::finish;
use crate::dice::{Dice, Weighted};
use crate::disk::SimDisk;
use crate::small_config;

const KEYS: usize = 4;
const LIVES: u64 = 4;
const HOUR: Duration = Duration::from_secs(3600);
const MONTHS: Duration = Duration::from_secs(100 * 24 * 3600);

#[derive(Clone, Copy)]
enum Operation {
    Request,
    Flush,
    Deferred,
    Checkpoint,
    Yield,
    Sleep,
}

/// What happens to the store between two lives.
#[derive(Clone, Copy)]
enum Interlude {
    Nothing,
    Months,
    Restore,
    EmptyVolume,
}

struct Simulation {
    dice: Dice,
    operations: Weighted<Operation>,
    endings: Weighted<Ending>,
    luck: Weighted<Luck>,
    backup: Option<SimDisk>,
}

/// The runtime's paused time, for steps to wait on.
struct RuntimeClock(tokio::time::Instant);

impl Clock for RuntimeClock {
    fn wall(&self) -> Timestamp {
        Timestamp::default() + self.elapsed()
    }

    fn elapsed(&self) -> Span {
        self.0.elapsed().into()
    }

    fn sleep(&self, span: Span) -> BoxFuture<()> {
        Box::pin(tokio::time::sleep(span.into()))
    }
}

/// Runs one seed, and panics on a broken guarantee.
pub fn run_seed(seed: u64) -> Counts {
    use Shape::*;
    let _hint =
        crate::support::OnPanic(format!("replay with: cargo simulate --seed {seed} --services 1"));
    // When tasks yield must depend on the seed alone, and not on earlier runs on this thread.
    internal::postpone_yield(seed as usize % 4);
    let (mut dice, mut disk) = (Dice::seeded(seed), SimDisk::new(seed));
    let design = Design {
        front: dice.pick(&[Front::Run, Front::Http, Front::Http, Front::Webhook]),
        shape: dice.pick(&[WithoutSteps, WithoutSteps, Sequence, Nested, Joined, Raced, Fallback]),
        resumes: dice.one_in(2),
        stores_requests: dice.one_in(2),
    };
    let interludes = [Interlude::Months, Interlude::Restore, Interlude::EmptyVolume];
    let interludes = Weighted::draw(&mut dice, &[Interlude::Nothing], &interludes);
    let (mut simulation, clock, witness) =
        (Simulation::new(dice), ManualClock::new(), Arc::default());
    // A webhook takes a 503 for a request to deliver again, so its time-out must not answer so.
    let time_outs =
        [None, None, Some(408), Some(504), Some(503).filter(|_| design.front != Front::Webhook)];
    for life in 0..LIVES {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().expect("a runtime");
        let timer = runtime.block_on(async { RuntimeClock(tokio::time::Instant::now()) });
        // Half of the services turn encryption on at their first restart, and rotate at the second.
        let builder = match life * (seed % 2) {
            0 => Store::builder(),
            1 => Store::builder().encryption(Keyring::new([1; 32])),
            _ => Store::builder().encryption(Keyring::new([2; 32]).retired([1; 32])),
        };
        let builder = internal::with_timer(builder.clock(clock.clone()), Arc::new(timer));
        let store = internal::open_in(&builder, &disk, |config| {
            small_config(config);
            (config.threads, config.reserve_bytes) = (Threads::Manual, 0);
            config.seed = Some(life);
        });
        let service = Service {
            store: store.expect("a healthy disk"),
            witness: Arc::clone(&witness),
            design,
            wait: simulation.dice.pick(&[Duration::ZERO, HOUR]),
            inner_timeout_status: simulation.dice.pick(&time_outs),
        };
        run_task(&service.store, Task::Sweep);
        runtime.block_on(simulation.live(&service));
        assert_eq!(witness.lock().violation, None);
        disk.power_cut();
        // Dropping the runtime ends the process's tasks, also those that the layer spawned.
        drop(runtime);
        run_task(&service.store, Task::Deferred);
        match (interludes.pick(&mut simulation.dice), &simulation.backup) {
            (Interlude::Nothing, _) | (Interlude::Restore, None) => {}
            (Interlude::Months, _) => {
                clock.advance(MONTHS);
                witness.lock().note_months_passed();
            }
            (loss, backup) => {
                let backup = backup.as_ref().filter(|_| matches!(loss, Interlude::Restore));
                disk = backup.map_or_else(|| SimDisk::new(seed), SimDisk::fork);
                witness.lock().note_loss();
            }
        }
    }
    witness.lock().counts
}

fn run_task(store: &Store, task: Task) {
    // It fails once the store has closed or lost its disk.
    let _ = internal::engine(store).expect("embedded").run(task);
}

/// Does the store's background work until the tasks are over, and it is no longer busy.
async fn finish_tasks(store: &Store, tasks: Vec<JoinHandle<()>>, is_busy: impl Fn() -> bool) {
    for round in 0.. {
        [Task::Deferred, Task::Flush].into_iter().for_each(|it| run_task(store, it));
        if tasks.iter().all(|task| task.is_finished()) && !is_busy() {
            break;
        }
        assert!(round < 20_000, "a request, a handler or the close hangs");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    for task in tasks {
        // The handler's own panic reaches the caller of `run`. Any other is a failed check.
        if let Err(panic) = task.await.map_err(tokio::task::JoinError::into_panic) {
            assert!(panic.is::<service::HandlerPanic>(), "a client panicked");
        }
    }
}

impl Simulation {
    fn new(mut dice: Dice) -> Self {
        use Operation::*;
        let unlucky = [Luck::Declined, Luck::NoConnection, Luck::HungUp];
        let errors = [Ending::EarlyError, Ending::LateError, Ending::Panic];
        Self {
            operations: Weighted::draw(
                &mut dice,
                &[Request, Flush, Sleep],
                &[Deferred, Checkpoint, Yield],
            ),
            endings: Weighted::draw(&mut dice, &[Ending::AsWorked], &errors),
            luck: Weighted::draw(&mut dice, &[Luck::Answered; 2], &unlucky),
            backup: None,
            dice,
        }
    }

    async fn live(&mut self, service: &Service) {
        let (store, mut tasks) = (&service.store, Vec::new());
        for _ in 0..20 + self.dice.below(80) {
            match self.operations.pick(&mut self.dice) {
                Operation::Request => tasks.push(tokio::spawn(self.client(service.clone()))),
                Operation::Flush => run_task(store, Task::Flush),
                Operation::Deferred => run_task(store, Task::Deferred),
                Operation::Checkpoint => run_task(store, Task::Checkpoint),
                Operation::Yield => tokio::task::yield_now().await,
                Operation::Sleep => handler::pause(self.dice.pick(&[1, 4, 12])).await,
            }
        }
        match self.dice.below(4) {
            0 => {}
            1 => {
                let close = store.close().timeout(HOUR);
                tasks.push(tokio::spawn(async { close.await.expect("every claim ends") }));
                finish_tasks(store, tasks, || false).await;
            }
            _ => {
                let tenant = store.tenant("shop").expect("a valid name");
                let is_busy = || tenant.usage().blocking().expect("open").open_claims > 0;
                finish_tasks(store, tasks, is_busy).await;
                check_doubts(service);
                self.operate(service).await;
            }
        }
    }

    /// What an operator and a reconciler do while no request is under way.
    async fn operate(&mut self, service: &Service) {
        let (store, dice) = (&service.store, &mut self.dice);
        if dice.one_in(2) {
            let (backup, engine) = (SimDisk::new(0), internal::engine(store).expect("embedded"));
            finish(store, engine.backup(backup.clone(), Arc::new(|_, _| {})))
                .expect("a healthy disk");
            self.backup = Some(backup);
        }
        let tenant = store.tenant("shop").expect("a valid name");
        for key in 0..KEYS {
            let record = finish(store, tenant.get(key.to_string())).expect("open");
            match record.map(|record| record.status()) {
                Some(Status::InProgress) => panic!("key {key} has no owner"),
                Some(Status::Abandoned) if service.design.stores_requests && dice.one_in(2) => {
                    reconcile(service, key).await;
                }
                Some(Status::Completed | Status::Failed) if dice.one_in(6) => {
                    assert!(finish(store, tenant.forget(key.to_string())).expect("open"));
                    service.witness.lock().note_forgotten(key);
                }
                _ => {}
            }
        }
    }

    /// Sends one request, and may give up on it after some time or at any of its awaits.
    fn client(&mut self, service: Service) -> impl Future<Output = ()> + use<> {
        let dice = &mut self.dice;
        let errors = dice.pick(&ERRORS);
        let script = Script {
            key: dice.below(KEYS),
            is_other_request: dice.one_in(10),
            calls: [(); 4].map(|()| (self.luck.pick(dice), dice.pick(&[0, 0, 3, 30]))),
            saves_progress: dice.one_in(6),
            is_batch: dice.one_in(3),
            ending: self.endings.pick(dice),
            error_status: dice.pick(errors),
        };
        let patience = dice.pick(&[HOUR, HOUR, HOUR, Duration::from_millis(10)]);
        let mut polls_left = if dice.one_in(4) { 1 + dice.below(12) } else { usize::MAX };
        async move {
            let mut request = pin!(tokio::time::timeout(patience, service.send(script)));
            poll_fn(|context| {
                polls_left -= 1;
                let is_over = request.as_mut().poll(context).is_ready() || polls_left == 0;
                if is_over { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
        }
    }
}

/// Each run that has no result is listed and counted, unless its key was lost or turned away.
fn check_doubts(Service { store, witness, .. }: &Service) {
    let listed = finish(store, store.unfinished(HOUR, None)).expect("open").records;
    assert_eq!(store.stats().blocking().expect("open").keys_in_doubt, listed.len() as u64);
    let mut witness = witness.lock();
    for key in 0..KEYS {
        if witness.is_in_doubt(key) {
            let is_listed = listed.iter().any(|record| record.key() == key.to_string().as_bytes());
            assert!(is_listed, "key {key} is in doubt, and the store does not say so");
            witness.counts.doubts += 1;
        }
    }
}

async fn reconcile(service: &Service, key: usize) {
    let reconciler =
        service.store.reconciler().backoff(Duration::ZERO, Duration::ZERO).max_attempts(u32::MAX);
    let mut reconciler = reconciler.only(move |record| record.key() == key.to_string().as_bytes());
    let Ok(Work::Finish(claim)) = finish(&service.store, Box::pin(reconciler.next())) else {
        panic!("key {key} was not handed out")
    };
    let worker = service.clone();
    let task = tokio::spawn(async move { worker.reconcile(claim).await });
    finish_tasks(&service.store, vec![task], || false).await;
}
