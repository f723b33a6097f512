//! Opens the store in a directory or at a URL, forks, and panics if the child hangs or does harm.
//! The second argument says what the child does with its handles: `drops` or `calls`.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use fork::Fork;
use onceward::{Claim, Error, ErrorKind, Fingerprint, Outcome, Store, Tenant};
use rustix::process::{Pid, Signal, kill_process};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() {
    let [place, deed] = [1, 2].map(|index| std::env::args().nth(index).unwrap());
    let name = format!("forking_{}", fastrand::u64(..));
    let directory = Some(Path::new(&place)).filter(|_| !place.contains("://"));
    let store = match directory {
        Some(directory) => Store::builder().admin_socket(true).open(directory),
        None if place.starts_with("postgres") => {
            onceward_postgres::builder(&place).table(&name).connect().blocking()
        }
        None => onceward_redis::builder(&place).prefix(&name).connect().blocking(),
    };
    let store = store.unwrap();
    let tenant = store.tenant(&name).unwrap();
    let claims = ["a", "b", "c"].map(|key| match tenant.claim(key, fingerprint()).blocking() {
        Ok(Outcome::Claimed(claim)) => claim,
        other => panic!("{other:?}"),
    });

    match fork::fork().unwrap() {
        Fork::Child if deed == "calls" => return assert_all_refused(store, tenant, claims),
        Fork::Child => return drop((claims, tenant, store)),
        Fork::Parent(child) => assert_ends_well(child),
    }

    claims.into_iter().for_each(|claim| claim.complete("parent").blocking().unwrap());
    assert!(tenant.get("child").blocking().unwrap().is_none());
    let Some(directory) = directory else { return };
    assert_eq!(Store::open(directory).unwrap_err().kind(), ErrorKind::Locked);
    // A socket's whole path may be too long.
    std::env::set_current_dir(directory).unwrap();
    UnixStream::connect("admin.sock").unwrap();
    store.close().blocking().unwrap();
    let reopened = Store::open(directory).unwrap().tenant(&name).unwrap();
    assert_eq!(reopened.get("a").blocking().unwrap().unwrap().result(), Some(&b"parent"[..]));
}

fn fingerprint() -> Fingerprint {
    Fingerprint::of("request")
}

fn assert_all_refused(store: Store, tenant: Tenant, [first, second, third]: [Claim; 3]) {
    let must_not_run = |_: &mut onceward::Transaction<'_>| -> Result<&str, Error> { panic!() };
    let batch = tenant.claim_many([("child", fingerprint())]).blocking();
    let errors = [
        tenant.claim("child", fingerprint()).blocking().err(),
        tenant.claim("child", fingerprint()).atomically(must_not_run).blocking().err(),
        batch.and_then(|mut answers| answers.remove(0)).err(),
        tenant.get("a").blocking().err(),
        tenant.usage().blocking().err(),
        tenant.table("rows").get("row").blocking().err(),
        first.save_progress("child").blocking().err(),
        first.complete("child").blocking().err(),
        second.release().blocking().err(),
        third.complete_with(must_not_run).blocking().err(),
        store.tenant("other").err(),
        store.reconciler().next_blocking().err(),
        store.health().blocking().err(),
        store.stats().blocking().err(),
        store.sweep().blocking().err(),
        store.backup("/dev/null/backup").blocking().err(),
        store.close().blocking().err(),
    ];
    for (index, error) in errors.into_iter().enumerate() {
        let error = error.unwrap_or_else(|| panic!("call {index} was not refused"));
        let is_clear = error.kind() == ErrorKind::Closed && error.to_string().contains("fork");
        assert!(is_clear && !error.may_have_committed(), "call {index}: {error:?}");
    }
    let own = Store::in_memory().unwrap().tenant("child").unwrap();
    assert!(matches!(own.claim("key", fingerprint()).blocking(), Ok(Outcome::Claimed(_))));
}

fn assert_ends_well(child: i32) {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if let Some(status) = fork::waitpid_nohang(child).unwrap() {
            return assert_eq!(status, 0, "the child failed");
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    kill_process(Pid::from_raw(child).unwrap(), Signal::KILL).unwrap();
    panic!("the child hangs");
}
