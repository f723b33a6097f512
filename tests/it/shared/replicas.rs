//! Several stores on one server, and the network between them.

use std::thread;

use onceward::{ErrorKind, Outcome, Quota, Tenant};
use onceward_testkit::conformance::records::all_pages;
use onceward_testkit::{claimed, fingerprint, recovered};

use super::proxy::{Network, Proxy};
use super::*;
use crate::support::*;

fn behind(proxy: &Proxy, server: Server, namespace: &str) -> Tenant {
    let store = server.connect(&proxy.url, namespace, Store::builder(), Duration::from_secs(2));
    store.blocking().unwrap().tenant("shop").unwrap()
}

#[test]
#[ignore = "needs servers"]
fn replicas_that_start_together_share_their_keys_and_a_live_claim_outlasts_the_lease() {
    for server in SERVERS {
        let name = namespace();
        let start = || {
            let tenant = server.open(&name, Store::builder()).tenant("shop").unwrap();
            (claim(&tenant, "key").unwrap(), tenant)
        };
        let (outcomes, tenants): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            [(); 6]
                .map(|()| scope.spawn(start))
                .map(|thread| thread.join().unwrap())
                .into_iter()
                .unzip()
        });
        let mut owners: Vec<_> = outcomes
            .into_iter()
            .filter(|outcome| !matches!(outcome, Outcome::InProgress(_)))
            .collect();
        assert_eq!(owners.len(), 1, "{server:?}");
        thread::sleep(2 * LEASE);
        assert!(
            tenants.iter().all(|tenant| matches!(claim(tenant, "key"), Ok(Outcome::InProgress(_))))
        );
        claimed(Ok(owners.remove(0))).complete("done").blocking().unwrap();
        assert!(tenants.iter().all(|tenant| result_of(tenant, "key") == Some(b"done".into())));
    }
}

#[test]
#[ignore = "needs servers"]
fn after_a_lost_reply_a_caller_recognises_its_own_write() {
    for server in [Server::Postgres, Server::Redis] {
        let proxy = Proxy::to(&server.url());
        let tenant = behind(&proxy, server, &namespace());
        // Each statement is prepared first, so that the reply that is lost is the write's own.
        let warm_up = || {
            assert!(proxy.works());
            let key = namespace();
            claimed(claim(&tenant, &key)).release().blocking().unwrap();
            complete(&tenant, &key, "");
            proxy.set(Network::LosesOneReply);
        };
        warm_up();
        let owner = claimed(claim(&tenant, "key"));
        warm_up();
        owner.complete("done").blocking().unwrap();
        assert_eq!(result_of(&tenant, "key").unwrap(), b"done");
        let owner = claimed(claim(&tenant, "released"));
        warm_up();
        owner.release().blocking().unwrap();
        assert_eq!(claimed(claim(&tenant, "released")).attempt(), 1);
        assert!(proxy.works());
    }
}

#[test]
#[ignore = "needs servers"]
fn a_replica_that_is_cut_off_gets_errors_loses_its_claim_and_carries_on() {
    for server in [Server::Postgres, Server::Sqlx, Server::Redis] {
        let (proxy, name) = (Proxy::to(&server.url()), namespace());
        let (cut_off, other) =
            (behind(&proxy, server, &name), server.open(&name, Store::builder()));
        let other = other.tenant("shop").unwrap();
        let old = claimed(claim(&cut_off, "key"));
        // A cut before the claim could leave it without a connection, and so never sent.
        proxy.set(Network::SwallowsFrom("unanswered"));
        let error = claim(&cut_off, "unanswered").unwrap_err();
        assert_eq!((error.kind(), error.may_have_committed()), (ErrorKind::Unavailable, true));
        assert!(
            error.to_string().contains("is unavailable after 2s: it does not answer"),
            "{error}"
        );

        let successor = recovered(other.claim("key", fingerprint()).wait(HOUR).blocking());
        proxy.set(Network::Works);
        eventually(|| cut_off.get("key").blocking().is_ok());
        assert_eq!(old.complete("late").blocking().unwrap_err().kind(), ErrorKind::ClaimLost);
        successor.complete("second").blocking().unwrap();
        assert_eq!(result_of(&cut_off, "key").unwrap(), b"second");
        complete(&cut_off, "unanswered", "");
    }
}

#[test]
#[ignore = "needs servers"]
fn a_release_that_does_not_get_through_takes_effect_once_the_server_answers() {
    for server in [Server::Postgres, Server::Sqlx, Server::Redis] {
        let (proxy, name) = (Proxy::to(&server.url()), namespace());
        let (cut_off, other) =
            (behind(&proxy, server, &name), server.open(&name, Store::builder()));
        let owner = claimed(claim(&cut_off, "key"));
        proxy.set(Network::Swallows);
        assert!(owner.release().blocking().unwrap_err().may_have_committed());
        proxy.set(Network::Works);
        eventually(|| other.tenant("shop").unwrap().get("key").blocking().unwrap().is_none());
    }
}

#[tokio::test]
#[ignore = "needs servers"]
async fn blocking_calls_inside_a_task_do_not_hang_when_tokio_wants_it_to_yield() {
    let tenant = Server::Redis.open(&namespace(), Store::builder()).tenant("shop").unwrap();
    for key in 0..200u8 {
        complete(&tenant, [key], [key]);
        assert_eq!(result_of(&tenant, [key]).unwrap(), [key]);
    }
}

#[test]
#[ignore = "needs servers"]
fn a_quota_counts_what_other_replicas_hold() {
    for server in SERVERS {
        let (name, limited) = (namespace(), Store::builder().store_quota(Quota::new().keys(3)));
        let [one, other] = [limited.clone(), limited].map(|builder| server.open(&name, builder));
        (0..3).for_each(|key| complete(&one.tenant("shop").unwrap(), [key], "ok"));
        let refused = claim(&other.tenant("another").unwrap(), "key").unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::QuotaExceeded);
        let stats = other.stats().blocking().unwrap();
        assert_eq!((stats.usage.keys, stats.usage.bytes, stats.synced), (3, 9, true));
    }
}

#[test]
#[ignore = "needs servers"]
fn pages_of_large_results_stay_small_and_tables_are_refused() {
    for server in SERVERS {
        let store = server.open(&namespace(), Store::builder());
        let tenant = store.tenant("shop").unwrap();
        (0..30).for_each(|key| complete(&tenant, [key], vec![key; 1 << 20]));
        assert!(store.export(None).blocking().unwrap().records.len() <= 9);
        assert_eq!(all_pages(|after| store.export(after)).len(), 30);
        let closure = claimed(claim(&tenant, "key"))
            .complete_with(|_| -> onceward::Result<&str> { panic!("it ran") });
        assert_eq!(closure.blocking().unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

#[test]
#[ignore = "needs servers"]
fn a_tenant_is_spread_over_the_cluster_whatever_its_name() {
    let name = namespace();
    fill_gently(&Server::Cluster.open(&name, Store::builder()).tenant("{tag}").unwrap(), 300);
    let mut node = redis::Client::open(Server::Cluster.url()).unwrap().get_connection().unwrap();
    let here: Vec<String> = redis::cmd("KEYS").arg(format!("{name}:*")).query(&mut node).unwrap();
    assert!((50..150).contains(&here.len()), "{}", here.len());
}

#[test]
#[ignore = "needs servers"]
fn redis_refuses_seeds_without_a_cluster_and_a_value_that_was_changed() {
    let (url, name) = (Server::Redis.url(), namespace());
    let seeded = onceward_redis::builder(&url).seed(&url).connect().blocking();
    assert_eq!(seeded.unwrap_err().kind(), ErrorKind::InvalidInput);

    let tenant = Server::Redis.open(&name, Store::builder()).tenant("shop").unwrap();
    let mut server = redis::Client::open(url).unwrap().get_connection().unwrap();
    for (key, offset) in [("stamp", 0), ("version", 10), ("keep", 40), ("body", 80)] {
        drop(claimed(claim(&tenant, key)));
        tenant.get(key).blocking().unwrap();
        redis::cmd("SETRANGE")
            .arg(format!("{name}:shop:{key}"))
            .arg(offset)
            .arg("damage")
            .exec(&mut server)
            .unwrap();
        assert_eq!(claim(&tenant, key).unwrap_err().kind(), ErrorKind::Damaged);
    }
    let open = claimed(claim(&tenant, "open"));
    complete(&tenant, "finished", "paid");
    for key in ["open", "finished"] {
        redis::cmd("PERSIST").arg(format!("{name}:shop:{key}")).exec(&mut server).unwrap();
        assert_eq!(claim(&tenant, key).unwrap_err().kind(), ErrorKind::Damaged);
    }
    assert_eq!(open.complete("paid").blocking().unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn a_server_that_is_down_or_a_bad_setting_is_a_clear_error_without_the_password() {
    // Bound and not listening, so that nothing else can answer there.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, timeout) = (socket.local_addr().unwrap(), Duration::from_millis(500));
    for (server, scheme) in [(Server::Postgres, "postgres"), (Server::Redis, "redis")] {
        let connect = |url: &str, name| {
            server.connect(url, name, Store::builder(), timeout).blocking().unwrap_err()
        };
        let url = format!("{scheme}://app:hunter2@{address}");
        let errors = [
            connect(&url, "keys"),
            connect(&url, "a\"; drop"),
            connect(&format!("{url}x"), "keys"),
        ];
        let kinds = errors.each_ref().map(|error| error.kind());
        assert_eq!(
            kinds,
            [ErrorKind::Unavailable, ErrorKind::InvalidInput, ErrorKind::InvalidInput]
        );
        assert!(!format!("{errors:?}").contains("hunter2"), "{errors:?}");
    }
}

#[test]
#[ignore = "needs servers"]
fn on_every_server_the_reconciler_finishes_each_order_and_the_gateway_acts_once() {
    thread::scope(|scope| {
        for server in SERVERS.into_iter().chain([Server::PgBouncer, Server::Sqlx, Server::Sentinel])
        {
            let scheme = if server == Server::Sqlx { "sqlx://" } else { "postgres://" };
            let (url, name) = (server.url().replace("postgres://", scheme), namespace());
            scope.spawn(move || {
                crate::checkout::check_orders(&url, &name, || server.open(&name, Store::builder()))
            });
        }
    });
}
