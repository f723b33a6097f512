use std::time::Duration;

use onceward::Work;
use onceward_testkit::conformance::records::{all_pages, essence};
use onceward_testkit::recovered;

use super::*;

#[test]
fn an_export_imports_unchanged_and_twice_is_harmless() {
    let scene = Scene::new();
    let (file, copy) = (scene.path("export.jsonl"), scene.path("copy"));
    assert_eq!(tool([&"export", &scene.store, &file, &"--json"]).json()[0]["exported_records"], 4);
    tool([&"export", &scene.store, &file]).assert_failed(2, "already exists");
    assert_eq!(tool([&"import", &copy, &file, &"--json"]).json()[0]["inserted"], 4);
    assert_eq!(tool([&"import", &copy, &file, &"--json"]).json()[0]["already_present"], 4);
    let [original, copy] = [&scene.store, &copy].map(|path| {
        let store = Store::open(path).unwrap();
        all_pages(|after| store.export(after))
    });
    assert!(original.values().map(essence).eq(copy.values().map(essence)));
}

#[test]
fn the_output_of_a_failed_export_fails_its_import() {
    let scene = Scene::new();
    std::fs::write(scene.path("piped"), tool([&"export", &scene.path("typo")]).out).unwrap();
    tool([&"import", &scene.store, &scene.path("piped")])
        .assert_failed(7, "line 1: the export failed");
}

#[test]
fn an_address_is_not_taken_for_a_directory_or_repeated() {
    let url = "postgres://app:hunter2@localhost/app";
    for run in [
        tool([&"compact", &url]),
        tool([&"salvage", &url, &url]),
        tool([&"import", &"host=localhost password=hunter2"]),
    ] {
        assert!(run.code == 2 && !run.err.contains("hunter2"), "{run:?}");
    }
}

#[test]
fn each_bad_line_is_named_and_the_others_are_imported() {
    let scene = Scene::new();
    let year = jiff::Timestamp::now().strftime("%Y").to_string().parse::<u32>().unwrap() + 2;
    let line = |key: &str, status: &str, time: &str| {
        format!(
            r#"{{"tenant":"old","key":"{key}","status":"{status}","result":"ok","expires_at":{time}}}"#
        )
    };
    let later = format!("\"{year}-01-01T00:00:00Z\"");
    let lines = [
        format!("\u{feff}{}", line("a", "completed", &later)),
        String::new(),
        line("b", "FAILED", &format!("\"{year}-01-01 02:00:00+02:00\"")),
        "{\"tenant\":".into(),
        line("c", "done", &later),
        line("d", "completed", "1900000000"),
        line("e", "completed", &later.replace('Z', "")),
        line("", "completed", &later),
        line("f", "completed", &later).replace("result", "resutl"),
        line("g", "completed", "\"2001-01-01T00:00:00Z\""),
    ];
    std::fs::write(scene.path("lines"), lines.join("\r\n")).unwrap();
    let run = tool([&"import", &scene.store, &scene.path("lines"), &"--json"]);
    for cause in [
        "line 4: EOF",
        "line 5: the status is \"done\"",
        "line 6: expires_at is 1900000000",
        "line 7: expires_at",
        "line 8: key \"\"",
        "line 9: unknown field `resutl`",
    ] {
        run.assert_failed(7, cause);
    }
    let counts: serde_json::Value = serde_json::from_str(&run.out).unwrap();
    assert_eq!(counts["bad_lines"], 6);
    let mut listed = tool([&"list", &scene.store, &"--tenant", &"old", &"--json"]).json();
    listed.sort_by_key(|record| record["key"].to_string());
    let shown: Vec<_> = listed
        .iter()
        .map(|record| format!("{} {} {}", record["key"], record["status"], record["expires_at"]))
        .collect();
    assert_eq!(shown, [format!(r#""a" "completed" {later}"#), format!(r#""b" "failed" {later}"#)]);
}

#[test]
fn table_rows_travel_with_an_export_of_one_moment() {
    let scene = Scene::new();
    let (file, copy) = (scene.path("export.jsonl"), scene.path("copy"));
    let service = scene.open(Store::builder().admin_socket(true));
    // More than a page of them, and more than one transaction can write.
    for number in 0..24u8 {
        let tenant = service.tenant(format!("bank {}", number % 2)).unwrap();
        let write = claimed(claim(&tenant, [number])).complete_with(|tx| {
            (0..100u8).try_for_each(|row| tx.put("ledger", [number, row, 0xff], [row; 2000]))?;
            Ok::<_, onceward::Error>("")
        });
        write.blocking().unwrap();
    }
    tool([&"export", &scene.store, &file, &"--tables"]).assert_failed(5, "export a backup");
    drop(service);
    let exported = tool([&"export", &scene.store, &file, &"--tables", &"--json"]).json();
    assert_eq!(exported[0]["exported_rows"], 2400);
    assert_eq!(tool([&"import", &copy, &file, &"--json"]).json()[0]["inserted_rows"], 2400);
    assert_eq!(tool([&"import", &copy, &file, &"--json"]).json()[0]["rows_already_present"], 2400);
    let [original, copy] = [&scene.store, &copy].map(|path| {
        let store = Store::open(path).unwrap();
        ["bank 0", "bank 1"].map(|name| {
            store.tenant(name).unwrap().table("ledger").range(.., 9999).blocking().unwrap()
        })
    });
    assert!(original == copy);
    let of_one = tool([&"export", &scene.store, &"--tables", &"--tenant", &"bank 1"]).json();
    assert_eq!(of_one.len(), 12 + 1200);
}

#[test]
fn an_import_with_no_good_line_creates_no_store() {
    let scene = Scene::new();
    let (file, new) = (scene.path("lines"), scene.path("new"));
    let good = tool([&"export", &scene.store]).json().remove(0);
    let mut over_the_limit = good.clone();
    over_the_limit["tenant"] = "t".repeat(5000).into();
    for (text, code, cause) in [
        ("tenant,key\n".into(), 7, "line 1: expected"),
        (over_the_limit.to_string(), 7, "the limit is"),
        (format!("\u{feff}\r\n [\r\n{good}\r\n]"), 1, "is a JSON array"),
        (tool([&"export", &scene.path("typo")]).out, 7, "the export failed"),
    ] {
        std::fs::write(&file, text).unwrap();
        tool([&"import", &new, &file]).assert_failed(code, cause);
        assert!(!new.exists(), "{cause}");
    }
    tool([&"import", &new, &"/dev/null", &"--json"]).json();
    Store::builder().create(false).open(&new).unwrap();
}

#[test]
fn table_rows_are_left_behind_only_on_request() {
    let scene = Scene::new();
    let tenant = scene.open(Store::builder()).tenant("bank").unwrap();
    let open_account = tenant.claim("open", onceward_testkit::fingerprint());
    open_account
        .atomically(|tx| tx.put("accounts", "alice", "90").map(|()| ""))
        .blocking()
        .unwrap();
    drop(tenant);
    let piped = tool([&"export", &scene.store]);
    piped.assert_failed(2, "--without-tables");
    std::fs::write(scene.path("piped"), piped.out).unwrap();
    assert_eq!(tool([&"import", &scene.path("copy"), &scene.path("piped")]).code, 7);
    assert_eq!(tool([&"export", &scene.store, &"--without-tables"]).json().len(), 5);
}

#[test]
fn an_export_carries_all_that_decides_a_retry() {
    #[derive(serde::Serialize)]
    struct Charge;
    #[derive(serde::Serialize)]
    struct Refund;
    for builder in [Store::builder(), crate::encryption::with_key([1; 32])] {
        let root = scratch();
        let [from, file, to] = ["from", "file", "to"].map(|name| root.path().join(name));
        let shop = |path| builder.clone().open(path).unwrap().tenant("shop").unwrap();
        let tenant = shop(&from);
        let cents = serde_json::json!({"cents": 10});
        tenant.run("exact", &cents, async |_| Ok(())).blocking().unwrap();
        let cut_off = tenant.run("in doubt", &Charge, async |_| Err::<(), _>("down".into()));
        cut_off.ttl(72 * HOUR).blocking().unwrap_err();
        let sent = tenant.get("in doubt").blocking().unwrap().unwrap().downstream_key().unwrap();
        let forgotten = claimed(claim(&tenant, "forgotten"));
        let outdated = forgotten.downstream_key();
        forgotten.complete("").blocking().unwrap();
        tenant.forget("forgotten").blocking().unwrap();
        drop(tenant);
        tool([&"export", &from, &file, &"--json"]).json();
        tool([&"import", &to, &file, &"--json"]).json();

        let tenant = shop(&to);
        let with_null = serde_json::json!({"cents": 10, "note": null});
        assert!(tenant.run("exact", &with_null, async |_| Ok(())).blocking().is_err());
        assert_ne!(claimed(claim(&tenant, "forgotten")).downstream_key(), outdated);
        assert_eq!(tenant.get("in doubt").blocking().unwrap().unwrap().expires_at(), None);
        assert!(tenant.run("in doubt", &Refund, async |_| Ok(())).resume().blocking().is_err());
        let resumed = tenant.run("in doubt", &Charge, async |attempt| Ok(attempt.downstream_key()));
        assert_eq!(resumed.resume().blocking().unwrap().value, sent);
        let finished = tenant.get("in doubt").blocking().unwrap().unwrap();
        assert_eq!(finished.expires_at(), Some(finished.status_since() + 72 * HOUR));
    }
}

/// By now the gateway may have forgotten the key, so another attempt could charge again.
#[test]
fn an_import_gives_a_reconciler_no_new_attempts() {
    let root = scratch();
    let [from, file, to] = ["from", "file", "to"].map(|name| root.path().join(name));
    let shop = |path| Store::open(path).unwrap().tenant("shop").unwrap();
    let next = |tenant: &onceward::Tenant, key: &'static str, attempts_max| {
        let reconciler = tenant.reconciler().only(move |it| it.key() == key.as_bytes());
        let reconciler = reconciler.backoff(Duration::ZERO, Duration::ZERO);
        reconciler.max_attempts(attempts_max).next_blocking().unwrap()
    };
    let tenant = shop(&from);
    for key in ["given up", "reconciled", "retried"] {
        drop(claimed(claim(&tenant, key)));
    }
    assert!(matches!(next(&tenant, "given up", 1), Work::GivenUp(_)));
    assert!(matches!(next(&tenant, "reconciled", 2), Work::Finish(_)));
    drop(recovered(claim(&tenant, "retried")));
    drop(tenant);
    tool([&"export", &from, &file, &"--json"]).json();
    let of_format_2 = r#"{"tenant":"shop","key":"older","status":"abandoned","attempt":2}"#;
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap() + of_format_2).unwrap();
    tool([&"import", &to, &file, &"--json"]).json();

    let tenant = shop(&to);
    assert!(tenant.get("given up").blocking().unwrap().unwrap().is_given_up());
    for key in ["reconciled", "older"] {
        assert!(matches!(next(&tenant, key, 2), Work::GivenUp(_)), "{key}");
    }
    assert!(matches!(next(&tenant, "retried", 2), Work::Finish(_)));
}
