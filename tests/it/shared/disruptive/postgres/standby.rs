//! Commits that the primary shows although its synchronous standby lacks them.

use std::thread::{ScopedJoinHandle, scope};

use onceward::{Claim, ErrorKind, Outcome, Result, Tenant};
use onceward_testkit::claimed;

use super::pair::{Pair, Role};
use super::*;

const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

/// A store with two open claims. Its lease outlasts the test, so no renewal locks their rows.
struct Replica {
    route: Route,
    store: Store,
    tenant: Tenant,
    claims: Vec<Claim>,
}

impl Replica {
    fn new(route: Route) -> Self {
        let (name, timeout) = (namespace(), Duration::from_secs(5));
        let store =
            route.driver.connect_with_lease(&route.url, &name, Store::builder(), timeout, HOUR);
        let store = store.blocking().unwrap();
        let tenant = store.tenant("shop").unwrap();
        let claims = ["completed", "committed"].map(|key| claimed(claim(&tenant, key))).into();
        Self { route, store, tenant, claims }
    }
}

/// What a call is, for the report of a failure, and the call.
type Call<'a> = (String, Box<dyn FnOnce() -> Result<()> + Send + 'a>);

/// Runs the calls at once, and `meanwhile` until they are over. None may succeed.
fn assert_all_unavailable(calls: Vec<Call>, mut meanwhile: impl FnMut()) {
    scope(|scope| {
        let (names, running): (Vec<_>, Vec<_>) =
            calls.into_iter().map(|(name, call)| (name, scope.spawn(call))).unzip();
        eventually(|| {
            meanwhile();
            running.iter().all(ScopedJoinHandle::is_finished)
        });
        let kinds = running.into_iter().map(|call| call.join().unwrap().map_err(|it| it.kind()));
        let wrong = names.iter().zip(kinds).filter(|(_, it)| *it != Err(ErrorKind::Unavailable));
        assert_eq!(Vec::from_iter(wrong), []);
    });
}

fn call<'a, T>(
    what: &str,
    route: &Route,
    work: impl FnOnce() -> Result<T> + Send + 'a,
) -> Call<'a> {
    (format!("{what} on {route:?}"), Box::new(|| work().map(drop)))
}

/// A claim, a completion, and a completion in the caller's transaction.
fn writes(Replica { route, tenant, claims, .. }: &mut Replica) -> [Call<'_>; 3] {
    let (committed, completed) = (claims.pop().unwrap(), claims.pop().unwrap());
    let (route, tenant) = (&*route, &*tenant);
    [
        call("a claim", route, move || claim(tenant, "new")),
        call("a completion", route, || completed.complete("receipt").blocking()),
        call("a commit", route, move || {
            route.commit(committed, "").inspect_err(|it| assert!(it.may_have_committed(), "{it}"))
        }),
    ]
}

fn reads(Replica { route, store, tenant, .. }: &Replica) -> [Call<'_>; 4] {
    [
        call("a replay", route, || claim(tenant, "completed")),
        call("a read", route, || tenant.get("committed").blocking()),
        call("an export", route, || store.export(None).blocking()),
        call("health", route, || store.health().blocking()),
    ]
}

/// Once the standby is back, the results that were held back are there, and no key is in doubt.
fn assert_recovered(replicas: &[Replica]) {
    for Replica { store, tenant, .. } in replicas {
        eventually(|| store.health().blocking().is_ok());
        for key in ["completed", "committed"] {
            assert!(matches!(claim(tenant, key), Ok(Outcome::Completed(_))));
        }
        complete(tenant, "new", "receipt");
    }
}

#[test]
#[ignore = "needs servers"]
fn a_restart_of_the_primary_reveals_nothing_that_the_standby_lacks() {
    let (pair, primary) = (Pair::start(), postgres_url(&["primary"]));
    let mut replicas = Vec::from_iter(pair.routes_of_both_roles().into_iter().map(Replica::new));
    run_script(&["--stop", "standby"]);
    let calls = Vec::from_iter(replicas.iter_mut().flat_map(writes));
    let (count, mut has_restarted) = (calls.len() as i64, false);
    assert_all_unavailable(calls, || {
        if !has_restarted {
            eventually(|| ask::<i64>(&primary, &format!("SELECT count(*) {WAITING}")) >= count);
            run_script(&["--stop", "primary"]);
            run_script(&["--start", "primary"]);
            has_restarted = true;
        }
    });
    assert_all_unavailable(replicas.iter().flat_map(reads).collect(), || ());
    run_script(&["--start", "standby"]);
    assert_recovered(&replicas);
}

fn check_cancelled_waits(routes: Vec<Route>, lose_standby: impl Fn(), mend: impl Fn()) {
    let mut replicas = Vec::from_iter(routes.into_iter().map(Replica::new));
    lose_standby();
    let (primary, mut cancelled) = (postgres_url(&["primary"]), 0);
    let mut cancel_every_wait = || {
        let cancel = format!("SELECT count(pg_cancel_backend(pid)) {WAITING}");
        cancelled += ask::<i64>(&primary, &cancel);
        std::thread::sleep(Duration::from_millis(50));
    };
    assert_all_unavailable(replicas.iter_mut().flat_map(writes).collect(), &mut cancel_every_wait);
    assert_all_unavailable(replicas.iter().flat_map(reads).collect(), &mut cancel_every_wait);
    assert!(cancelled >= 3 * replicas.len() as i64);
    mend();
    assert_recovered(&replicas);
}

#[test]
#[ignore = "needs servers"]
fn a_cancelled_wait_for_a_standby_that_is_down_is_no_success() {
    let pair = Pair::start();
    let (stop, start) = (["--stop", "standby"], ["--start", "standby"]);
    check_cancelled_waits(pair.routes_of_both_roles(), || run_script(&stop), || run_script(&start));
}

#[test]
#[ignore = "needs servers"]
fn a_cancelled_wait_is_no_success_while_a_standby_is_connected_that_does_not_count() {
    let (pair, primary) = (Pair::start(), postgres_url(&["primary"]));
    let name = |standbys| configure(&primary, "synchronous_standby_names", standbys);
    // With a plain role, sqlx has no way to tell: see docs/postgresql.md.
    let routes = [&pair.routes(Role::Superuser)[..], &pair.routes(Role::Plain)[..2]].concat();
    check_cancelled_waits(routes, || name("absent"), || name("ANY 1 (absent, walreceiver)"));
}

#[test]
#[ignore = "needs servers"]
fn a_read_waits_for_as_many_standbys_as_a_commit_does() {
    let (pair, primary) = (Pair::start(), postgres_url(&["primary"]));
    let url = &pair.routes(Role::Superuser)[0].url;
    let tenant = Server::Postgres.open_impatient(url, &namespace()).tenant("shop").unwrap();
    let is_read = || tenant.get("key").blocking().is_ok();
    for (enough, too_few) in [
        ("walreceiver, absent2", "2 (walreceiver, absent)"),
        ("FIRST 1 (absent, walreceiver)", "first 2(*)"),
        ("ANY 1 (\"2 (\", *)", "ANY 2 (walreceiver, absent)"),
    ] {
        configure(&primary, "synchronous_standby_names", enough);
        eventually(is_read);
        configure(&primary, "synchronous_standby_names", too_few);
        assert!(!is_read(), "{too_few}");
    }
}
