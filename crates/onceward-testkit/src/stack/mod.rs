//! Runs a whole service on a simulated disk, and counts the effects of its handler.
//!
//! Requests go through the HTTP layer, `Tenant::run` or `run_many`, and a reconciler finishes some.
//! Between their steps fall time-outs inside and outside, cancellations, panics, closes and power
//! cuts. All choices come from one seed.

mod service;
mod witness;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use onceward::{Keyring, Status, Store, Work, internal};
use onceward_engine::{Step, Threads};
use parking_lot::Mutex;
use service::{Ending, Script, Service};
pub use witness::Counts;
use witness::Witness;

use crate::damage::finish;
use crate::dice::Dice;
use crate::disk::SimDisk;
use crate::small_config;

const KEYS: usize = 4;
const HOUR: Duration = Duration::from_secs(3600);

/// Runs one seed, and panics on a broken guarantee.
pub fn run_seed(seed: u64) -> Counts {
    let _hint =
        crate::support::OnPanic(format!("replay with: cargo simulate --seed {seed} --services 1"));
    let (mut dice, disk) = (Dice::seeded(seed), SimDisk::new(seed));
    let (resumes, has_steps) = (dice.one_in(3), dice.one_in(3));
    let (is_http, witness) = (dice.one_in(2), Arc::new(Mutex::new(Witness::new(resumes))));
    for life in 0..3 {
        // Half of the services turn encryption on at their first restart, and rotate at the second.
        let builder = match life * (seed % 2) {
            0 => Store::builder(),
            1 => Store::builder().encryption(Keyring::new([1; 32])),
            _ => Store::builder().encryption(Keyring::new([2; 32]).retired([1; 32])),
        };
        let store = internal::open_in(&builder, &disk, |config| {
            small_config(config);
            (config.threads, config.reserve_bytes) = (Threads::Manual, 0);
            config.seed = Some(life);
        });
        let store = store.expect("a healthy disk");
        let service = Service {
            store: store.clone(),
            witness: witness.clone(),
            is_http,
            resumes,
            has_steps,
            wait: dice.pick(&[Duration::ZERO, HOUR]),
            inner_timeout_status: dice.pick(&[None, Some(408), Some(503), Some(504)]),
        };
        // Dropping the runtime ends the process's tasks, also those that the layer spawned.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().expect("a runtime");
        runtime.block_on(live(&service, &mut dice));
        assert!(!witness.lock().has_second_effect, "a key had its effect twice");
        disk.power_cut();
        drop(runtime);
        step(&store, Step::Deferred);
    }
    witness.lock().counts
}

fn step(store: &Store, step: Step) {
    // A step fails once the store has closed or lost its disk.
    let _ = internal::engine(store).expect("embedded").step(step);
}

async fn live(service: &Service, dice: &mut Dice) {
    let (store, mut tasks) = (&service.store, Vec::new());
    for _ in 0..20 + dice.below(60) {
        match dice.below(10) {
            0..3 => tasks.push(tokio::spawn(client(service.clone(), dice))),
            3..6 => step(store, Step::Flush),
            6 => step(store, dice.pick(&[Step::Deferred, Step::Deferred, Step::Checkpoint])),
            7 => tokio::task::yield_now().await,
            _ => tokio::time::sleep(Duration::from_millis(dice.pick(&[1, 4, 12]))).await,
        }
    }
    let closes = match dice.below(3) {
        0 => return,
        ending => ending == 1,
    };
    if closes {
        let close = store.close().timeout(HOUR);
        tasks.push(tokio::spawn(async { close.await.expect("every claim ends") }));
    }
    let tenant = store.tenant("shop").expect("a valid name");
    let is_busy = || !closes && tenant.usage().blocking().expect("open").open_claims > 0;
    for round in 0.. {
        [Step::Deferred, Step::Flush].into_iter().for_each(|it| step(store, it));
        if tasks.iter().all(|task| task.is_finished()) && !is_busy() {
            break;
        }
        assert!(round < 2000, "a request, a handler or the close hangs");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    for task in tasks {
        // The handler's own panic reaches the caller of `run`. Any other is a failed check.
        if let Err(panic) = task.await.map_err(tokio::task::JoinError::into_panic) {
            assert!(panic.is::<service::HandlerPanic>(), "a client panicked");
        }
    }
    for key in (0..KEYS).filter(|_| !closes) {
        let record = finish(store, tenant.get(key.to_string())).expect("open");
        let status = record.map(|record| record.status());
        assert_ne!(status, Some(Status::InProgress), "key {key} has no owner");
        assert!(
            status.is_some() || !service.witness.lock().has_effect(key),
            "key {key} was forgotten"
        );
        match status {
            Some(Status::Abandoned) if service.resumes && dice.one_in(2) => reconcile(service, key),
            Some(Status::Completed | Status::Failed) if dice.one_in(4) => {
                assert!(finish(store, tenant.forget(key.to_string())).expect("open"));
                service.witness.lock().forget(key);
            }
            _ => {}
        }
    }
}

fn reconcile(service: &Service, key: usize) {
    let reconciler =
        service.store.reconciler().backoff(Duration::ZERO, Duration::ZERO).max_attempts(u32::MAX);
    let mut reconciler = reconciler.only(move |record| record.key() == key.to_string().as_bytes());
    let Ok(Work::Finish(claim)) = finish(&service.store, Box::pin(reconciler.next())) else {
        panic!("key {key} was not handed out")
    };
    let finished = Box::pin(async {
        service.reconcile(claim).await;
        Ok(())
    });
    finish(&service.store, finished).expect("no error is returned");
}

/// Sends one request, and may give up on it after some time or at any of its awaits.
fn client(service: Service, dice: &mut Dice) -> impl Future<Output = ()> + use<> {
    use Ending::{Declined, NothingHappened, Panic, Success, Unknown};
    let script = Script {
        key: dice.below(KEYS),
        is_other_request: dice.one_in(10),
        pauses_ms: [(); 2].map(|()| dice.pick(&[0, 0, 3, 30])),
        saves_progress: dice.one_in(4),
        is_batch: dice.one_in(3),
        ending: dice.pick(&[
            Success,
            Success,
            Declined,
            NothingHappened,
            NothingHappened,
            Unknown,
            Panic,
        ]),
    };
    let patience = dice.pick(&[HOUR, HOUR, Duration::from_millis(10)]);
    let mut polls_left = if dice.one_in(3) { 1 + dice.below(6) } else { usize::MAX };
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
