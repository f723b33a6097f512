//! Settings of the server that would let it lose what it has acknowledged.

use onceward::{ErrorKind, Outcome, Resolution};
use onceward_testkit::{claimed, fingerprint, recovered};

use super::*;

/// A setting of the shared server, which is `on` again afterwards.
struct Changed(&'static str);

impl Changed {
    fn to(setting: &'static str, value: &str) -> Self {
        configure(&Server::Postgres.url(), setting, value);
        Self(setting)
    }
}

impl Drop for Changed {
    fn drop(&mut self) {
        configure(&Server::Postgres.url(), self.0, "on");
    }
}

#[track_caller]
fn assert_blames_fsync<T: std::fmt::Debug>(result: onceward::Result<T>) {
    let error = result.unwrap_err();
    let names_the_ways_out = ["fsync", "allow_unsynced"].map(|it| error.to_string().contains(it));
    assert_eq!((error.kind(), names_the_ways_out), (ErrorKind::Unsupported, [true; 2]), "{error}");
    assert!(!error.may_have_committed());
}

#[test]
#[ignore = "needs servers"]
fn a_server_that_does_not_sync_is_refused_at_connecting() {
    let _unsynced = Changed::to("fsync", "off");
    for route in routes() {
        let name = namespace();
        assert_blames_fsync(route.connect(&name));
        assert!(ask::<bool>(&route.url, &format!("SELECT to_regclass('{name}') IS NULL")));
    }
}

#[test]
#[ignore = "needs servers"]
fn a_server_that_stops_syncing_refuses_only_new_claims() {
    for route in routes() {
        let store = route.connect(&namespace()).unwrap();
        let tenant = store.tenant("shop").unwrap();
        complete(&tenant, "done", "receipt");
        let open = claimed(claim(&tenant, "open"));
        for key in ["abandoned", "resolved"] {
            drop(claimed(claim(&tenant, key)));
        }

        let unsynced = Changed::to("fsync", "off");
        assert_blames_fsync(claim(&tenant, "new"));
        assert_blames_fsync(claim(&tenant, "abandoned"));
        let start = |key: u8| tenant.claim([key], fingerprint()).into_future();
        together((0..20).map(start)).into_iter().for_each(assert_blames_fsync);
        assert_blames_fsync(store.health().blocking());
        assert!(matches!(claim(&tenant, "done"), Ok(Outcome::Completed(_))));
        open.complete("receipt").blocking().unwrap();
        let in_doubt = tenant.get("resolved").blocking().unwrap().unwrap();
        store.resolve(&in_doubt, Resolution::Forget).blocking().unwrap();
        assert!(!store.stats().blocking().unwrap().synced);

        drop(unsynced);
        store.health().blocking().unwrap();
        complete(&tenant, "new", "receipt");
        drop(recovered(claim(&tenant, "abandoned")));
    }
}

#[test]
#[ignore = "needs servers"]
fn allow_unsynced_accepts_such_a_server_and_an_inspection_can_still_resolve_there() {
    let (_unsynced, _in_runtime) = (Changed::to("fsync", "off"), APPLICATION.enter());
    let (url, name) = (Server::Postgres.url(), namespace());
    let builder = onceward_postgres::builder(&url).table(&name);
    let on_sqlx = onceward_sqlx::builder(&sqlx::PgPool::connect_lazy(&url).unwrap()).table(&name);
    for allowed in [builder.clone().allow_unsynced().connect(), on_sqlx.allow_unsynced().connect()]
    {
        let (store, shop) = (allowed.blocking().unwrap(), namespace());
        let tenant = store.tenant(&shop).unwrap();
        fill_gently(&tenant, 50);
        drop(claimed(claim(&tenant, "key")));
        drop(recovered(claim(&tenant, "key")));
        store.health().blocking().unwrap();
        assert!(!store.stats().blocking().unwrap().synced);
        store.close().blocking().unwrap();

        let tool = builder.clone().for_inspection().connect().blocking().unwrap();
        let tenant = tool.tenant(&shop).unwrap();
        let in_doubt = tenant.get("key").blocking().unwrap().unwrap();
        tool.resolve(&in_doubt, Resolution::Complete(b"paid".into())).blocking().unwrap();
        assert_eq!(result_of(&tenant, "key").unwrap(), b"paid");
        assert_blames_fsync(claim(&tenant, "new"));
        assert_blames_fsync(tool.health().blocking());
    }
}

#[test]
#[ignore = "needs servers"]
fn no_reload_weakens_the_commits_of_a_store() {
    for route in routes() {
        let name = namespace();
        let tenant = route.connect(&name).unwrap().tenant("shop").unwrap();
        let refuse_weak_commits = format!(
            "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 ASSERT current_setting('synchronous_commit') = 'on', 'a weak commit'; RETURN NULL;
             END $$;
             CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE ON {name}
                 INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {name}()"
        );
        run(&Server::Postgres.url(), &refuse_weak_commits);
        for weaker in ["off", "local", "remote_write"] {
            let _weakened = Changed::to("synchronous_commit", weaker);
            complete(&tenant, weaker, "receipt");
            route.commit(claimed(claim(&tenant, namespace())), "").unwrap();
        }
    }
}
