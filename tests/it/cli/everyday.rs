use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use super::*;

#[test]
fn reading_changes_nothing_and_shows_results_only_on_request() {
    let scene = Scene::new();
    let (store, before) = (&scene.store, files_in(&scene.store));
    assert_eq!(tool([&"stats", store, &"--json"]).json()[0]["keys"], 4);
    let plain = tool([&"get", store, &"shop", &"done"]).out;
    assert!(plain.contains("completed") && !plain.contains("secret"), "{plain}");
    assert_eq!(
        tool([&"get", store, &"shop", &"done", &"--show-result", &"--json"]).json()[0]["result"],
        "secret receipt"
    );
    let binary =
        tool([&"get", store, &"shop", &"/xtbMko=", &"--base64", &"--show-result", &"--json"]);
    assert_eq!(binary.json()[0]["result_base64"], "/g==");
    tool([&"get", store, &"shop", &"absent"]).assert_failed(3, "has no key \"absent\"");
    assert_eq!(tool([&"list", store]).out.lines().count(), 5);
    assert_eq!(
        tool([&"list", store, &"--status", &"Failed", &"--json"]).json()[0]["key"],
        "declined"
    );
    assert_eq!(tool([&"list", store, &"--limit", &"2", &"--json"]).json().len(), 2);
    assert!(tool([&"list", store, &"--older-than", &"2d", &"--json"]).json().is_empty());
    assert_eq!(tool([&"export", store]).json().len(), 4);
    assert_eq!(tool([&"export", store, &"--finished"]).json().len(), 3);
    assert_eq!(tool([&"verify", store, &"--json"]).json()[0]["intact_records"], 4);
    tool([&"backup", store, &scene.path("backup"), &"--json"]).json();
    tool([&"salvage", store, &scene.path("salvaged"), &"--json"]).json();
    assert!(files_in(store) == before);

    for command in ["stats", "list", "export", "verify", "sweep", "compact"] {
        tool([&command, &scene.path("typo")]).assert_failed(3, "there is no store");
        assert!(!scene.path("typo").exists());
    }
}

#[test]
fn keys_and_tenants_cannot_steer_the_terminal() {
    let scene = Scene::new();
    let hostile = "a\x1b]0;x\x07\r\n\u{9b}\u{202e}é";
    complete(&scene.open(Store::builder()).tenant(hostile).unwrap(), hostile, hostile);
    let get = |flag| tool([&"get", &scene.store, &hostile, &hostile, &"--show-result", &flag]);
    assert_eq!(get("--json").json()[0]["key"], hostile);
    let missing = tool([&"get", &scene.store, &hostile, &"absent"]).err;
    for shown in [
        tool([&"list", &scene.store]).out,
        get("-y").out,
        get("--json").out,
        tool([&"export", &scene.store]).out,
        missing,
    ] {
        assert!(
            shown.contains('é') && shown.chars().all(|c| matches!(c, ' '..='~' | '\n' | 'é')),
            "{shown:?}"
        );
    }
}

#[test]
fn nothing_destructive_happens_unconfirmed() {
    let scene = Scene::new();
    let store = &scene.store;
    tool([&"resolve", store, &"shop", &"stuck", &"--forget", &"--even-with-progress"])
        .assert_failed(6, "--yes");
    tool([&"purge", store, &"shop"]).assert_failed(6, "--yes");
    tool([&"compact", store]).assert_failed(6, "--yes");
    tool([&"resolve", store, &"shop", &"stuck", &"--complete", &"-y"]).assert_failed(2, "--result");
    tool([&"resolve", store, &"shop", &"done", &"--forget", &"-y"])
        .assert_failed(1, "never replaced");

    let fail = |form| {
        tool([&"resolve", store, &"shop", &"stuck", &"--fail", &"--result", &"late", &"-y", &form])
    };
    fail("--json").assert_failed(2, "--http-status");
    fail("--typed").assert_failed(2, "not JSON");
    assert_eq!(fail("--raw").code, 0);
    tool([&"purge", store, &"shpo", &"-y"]).assert_failed(3, "holds nothing");
    assert_eq!(
        result_of(&scene.open(Store::builder()).tenant("shop").unwrap(), "stuck").unwrap(),
        b"late"
    );
    assert_eq!(tool([&"purge", store, &"shop", &"-y", &"--json"]).json()[0]["purged_records"], 4);
}

#[test]
fn a_held_store_is_reached_through_its_socket_or_its_holder_is_named() {
    let scene = Scene::new();
    let held = scene.open(Store::builder());
    let refused = tool([&"stats", &scene.store]);
    refused.assert_failed(5, "admin_socket(true)");
    assert!(
        !cfg!(target_os = "linux")
            || refused.err.contains(&format!("process {}", std::process::id()))
    );
    drop(held);

    let short = Store::builder().ttl(Duration::from_millis(1)).background_sweep(false);
    let (held, socket) = (scene.open(short.admin_socket(true)), scene.store.join("admin.sock"));
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let tenant = held.tenant("shop").unwrap();
    complete(&tenant, "brief", "");
    let owner = claimed(claim(&tenant, "open"));
    let stats = &tool([&"stats", &scene.store, &"--json"]).json()[0];
    assert_eq!(
        (&stats["claimed"], &stats["open_claims"], &stats["health"]),
        (&2.into(), &1.into(), &"ok".into())
    );
    eventually(|| {
        tool([&"sweep", &scene.store, &"--json"]).json()[0]["swept_records"] == 1
            || tenant.usage().blocking().unwrap().keys == 5
    });
    tool([&"verify", &scene.store, &"--json"]).json();
    tool([&"get", &scene.store, &"", &"key"]).assert_failed(2, "is empty");
    tool([&"compact", &scene.store, &"-y"]).assert_failed(5, "stop it first");
    tool([&"purge", &scene.store, &"shop", &"-y"]).assert_failed(7, "1 keys were in use");
    drop((owner, tenant, held));
    eventually(|| !socket.exists());
}

#[test]
fn bench_and_completions_print_and_leave_nothing() {
    let directory = scratch();
    let rows = tool([&"bench", &directory.path(), &"--seconds", &"1", &"--json"]).json();
    assert_eq!(
        rows.iter().map(|row| row["callers"].as_u64().unwrap()).collect::<Vec<_>>(),
        [1, 1, 8, 64]
    );
    assert!(files_in(&directory).is_empty());
    assert!(tool([&"completions", &"bash"]).out.contains("salvage"));
}
