//! Code that the store calls but does not own: recorders, subscribers and wakers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use onceward::{ErrorKind, Outcome, Store};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, fingerprint, recovered};

use crate::disk_faults::stall_syncs;
use crate::support::*;

fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("a bug in the service"))
}

/// Fails the test if `work` hangs or panics.
fn within_a_minute(work: impl FnOnce() + Send + 'static) {
    let worker = std::thread::spawn(work);
    eventually(|| worker.is_finished());
    worker.join().unwrap();
}

/// Claims, recovers, completes and closes. A blocking caller runs the commit's callbacks itself.
fn use_and_close(store: &Store) {
    let tenant = store.tenant("shop").unwrap();
    drop(claimed(claim(&tenant, "key")));
    recovered(claim(&tenant, "key")).complete("done").blocking().unwrap();
    assert_eq!(result_of(&tenant, "key").unwrap(), b"done");
    store.stats().blocking().unwrap();
    store.close().blocking().unwrap();
}

struct BrokenRecorder;

impl metrics::Recorder for BrokenRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        panic_quietly()
    }
    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        panic_quietly()
    }
    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        panic_quietly()
    }
}

#[test]
fn a_recorder_that_panics_harms_no_call() {
    within_a_minute(|| {
        metrics::with_local_recorder(&BrokenRecorder, || {
            use_and_close(&Store::in_memory().unwrap())
        })
    });
}

#[test]
fn a_subscriber_that_panics_harms_no_call() {
    within_a_minute(|| {
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        let subscriber = subscriber.with_writer(|| -> std::io::Sink { panic_quietly() }).finish();
        tracing::subscriber::with_default(subscriber, || {
            use_and_close(&Store::in_memory().unwrap())
        })
    });
}

struct OnWake<F>(F, AtomicBool);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.1.store(true, SeqCst);
        self.0();
    }
}

/// Starts `call` with a waker that runs `on_wake`, and returns a function that waits for that.
fn start_with_waker<C: IntoFuture<IntoFuture: Unpin>>(
    call: C,
    on_wake: impl Fn() + Send + Sync + 'static,
) -> impl FnOnce() -> C::IntoFuture {
    let (mut call, wake) = (call.into_future(), Arc::new(OnWake(on_wake, false.into())));
    let waker = Waker::from(wake.clone());
    assert!(std::pin::Pin::new(&mut call).poll(&mut Context::from_waker(&waker)).is_pending());
    move || {
        eventually(|| wake.1.load(SeqCst));
        call
    }
}

#[test]
fn a_waker_that_panics_harms_no_other_call() {
    within_a_minute(|| {
        let disk = SimDisk::new(0);
        let store = on_simulated_disk(&disk).unwrap();
        let tenant = store.tenant("other").unwrap();
        let stall = stall_syncs(&disk);
        let start = |key| start_with_waker(tenant.claim([key], fingerprint()), || panic_quietly());
        let woken_by_a_sync = [0, 1, 2].map(start);
        drop(stall);
        drop(woken_by_a_sync.map(|woken| woken()));

        let owner = claimed(claim(&tenant, "held"));
        let wait = |wait| tenant.claim("held", fingerprint()).wait(wait);
        drop(start_with_waker(wait(Duration::from_millis(100)), || panic_quietly())());
        assert!(matches!(wait(Duration::from_millis(1)).blocking(), Ok(Outcome::InProgress(_))));
        let woken_by_the_owner = start_with_waker(wait(HOUR), || panic_quietly());
        owner.complete("done").blocking().unwrap();
        drop(woken_by_the_owner());
        use_and_close(&store);
    });
}

#[test]
fn a_waker_that_blocks_on_the_store_is_refused() {
    within_a_minute(|| {
        let disk = SimDisk::new(0);
        let store = on_simulated_disk(&disk).unwrap();
        let (tenant, (report, reported)) =
            (store.tenant("other").unwrap(), std::sync::mpsc::channel());
        let stall = stall_syncs(&disk);
        let woken = start_with_waker(tenant.claim("first", fingerprint()), move || {
            report.send(claim(&tenant, "second").map(drop)).unwrap();
        });
        drop(stall);
        assert_eq!(reported.recv().unwrap().unwrap_err().kind(), ErrorKind::Reentrant);
        drop(woken());
        use_and_close(&store);
    });
}
