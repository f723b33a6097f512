//! Encryption on the embedded store.

use onceward::{Atomic, Fingerprint, Work};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::*;

fn put(store: &Store, key: &str, value: impl AsRef<[u8]>) {
    let claim = store.tenant("bank").unwrap().claim(key, fingerprint());
    let put = claim.atomically(|tx| tx.put("cards", key, &value).map(|()| value.as_ref().to_vec()));
    assert!(matches!(put.blocking(), Ok(Atomic::Committed(_))));
}

fn row(store: &Store, key: &str) -> Result<Option<Vec<u8>>, Error> {
    store.tenant("bank")?.table("cards").get(key).blocking()
}

#[test]
fn no_file_backup_export_or_log_holds_the_secret_and_each_copy_decrypts() {
    for is_encrypted in [true, false] {
        let (root, secret) = (scratch(), Secret::new());
        let path = |name| root.path().join(name);
        let builder = || if is_encrypted { with_key(EARLIER) } else { Store::builder() };
        let store = builder().open(path("store")).unwrap();
        secret.store_in(&store, &path("log"));
        put(&store, "atomic", &secret.0);
        let claim = claimed(claim(&store.tenant("bank").unwrap(), "with"));
        claim
            .complete_with(|tx| tx.put("cards", "with", &secret.0).map(|()| &secret.0))
            .blocking()
            .unwrap();
        drop(store);

        // None of these is given the key.
        tool([&"verify", &path("store"), &"--json"]).json();
        tool([&"backup", &path("store"), &path("backup"), &"--json"]).json();
        tool([&"salvage", &path("store"), &path("salvaged"), &"--json"]).json();
        tool([&"export", &path("store"), &path("export"), &"--tables", &"--json"]).json();
        tool([&"import", &path("imported"), &path("export"), &"--json"]).json();
        tool([&"compact", &path("imported"), &"--yes", &"--json"]).json();
        assert_eq!(secret.found_in(path("log")), "");
        for copy in ["store", "backup", "salvaged", "export", "imported"] {
            assert_eq!(secret.found_in(path(copy)).is_empty(), is_encrypted, "{copy}");
            if copy != "export" {
                let store = builder().open(path(copy)).unwrap();
                secret.assert_readable_in(&store);
                let rows = store.tenant("bank").unwrap().table("cards").range(.., 9).blocking();
                let expected = ["atomic", "with"].map(|key| (key.into(), secret.0.clone().into()));
                assert_eq!(rows.unwrap(), expected);
            }
        }
    }
}

#[test]
fn no_file_or_export_holds_a_label_or_a_fingerprint_but_reconcilers_and_the_tool_can_use_them() {
    let root = scratch();
    let (store, export) = (root.path().join("store"), root.path().join("export"));
    let (label, hash) = ("POST /reset/token", Sha256::digest("card 4242"));
    let tenant = with_key(EARLIER).open(&store).unwrap().tenant("shop").unwrap();
    drop(tenant.claim("key", Fingerprint::of("card 4242")).label(label).blocking());
    drop(tenant);
    tool([&"export", &store, &export, &"--json"]).json();
    for bytes in files_in(&store).into_values().chain([std::fs::read(&export).unwrap()]) {
        for secret in [label.as_bytes(), &hash, hex::encode(hash).as_bytes()] {
            assert!(!bytes.windows(secret.len()).any(|window| window == secret));
        }
    }

    let keys = key_file(root.path(), &[CURRENT, EARLIER]);
    let list = || tool([&"list", &store, &"--label", &"POST /reset", &"--json"]);
    list().assert_failed(2, "--key-file");
    let with_keys = tool([&"list", &store, &"--label", &"POST", &"--json", &"--key-file", &keys]);
    assert_eq!(with_keys.json()[0]["label"], label);
    let rotated = Store::builder().encryption(Keyring::from_file(keys).unwrap());
    let service = rotated.admin_socket(true).open(&store).unwrap();
    let listed = list().json().remove(0);
    let reconciler = service.reconciler().backoff(Duration::ZERO, HOUR);
    let work = reconciler.only(move |record| record.label() == Some(label)).next_blocking();
    let Ok(Work::Finish(claim)) = work else { panic!("{work:?}") };
    assert_eq!(listed["downstream_key"], claim.downstream_key());
}

#[test]
fn a_store_that_encrypts_refuses_clear_text_and_so_do_its_copies() {
    let root = scratch();
    let path = |name| root.path().join(name);
    let import = |file: &Path| tool([&"import", &path("store"), &file]);
    assert_clear_text_is_refused(|builder| builder.open(path("store")).unwrap(), import);
    let row = r#"{"tenant":"bank","table":"cards","key":"alice","value":"4242"}"#;
    std::fs::write(path("row"), row).unwrap();
    import(&path("row")).assert_failed(1, "--key-file");

    tool([&"backup", &path("store"), &path("backup"), &"--json"]).json();
    tool([&"salvage", &path("store"), &path("salvaged"), &"--json"]).json();
    tool([&"compact", &path("store"), &"--yes", &"--json"]).json();
    for copy in ["backup", "salvaged", "store"] {
        let refused = claim(&Store::open(path(copy)).unwrap().tenant("shop").unwrap(), "new");
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Encryption, "{copy}");
    }
}

#[test]
fn encrypting_ends_only_by_an_explicit_step_and_the_tools_keys_do_not_start_it() {
    let (root, directory) = (scratch(), scratch());
    assert_encrypting_can_be_stopped(|builder| builder.open(&directory).unwrap());
    let keys = key_file(root.path(), &[EARLIER]);
    tool([&"sweep", &directory.path(), &"--key-file", &keys, &"--json"]).json();
    Store::open(&directory).unwrap().health().blocking().unwrap();
}

#[test]
fn without_its_key_nothing_is_new_replayed_or_changed() {
    let (root, secret) = (scratch(), Secret::new());
    let open = |builder: Builder| builder.open(root.path().join("store")).unwrap();
    secret.store_in(&open(with_key(EARLIER)), &root.path().join("log"));
    for builder in [Store::builder(), with_key(CURRENT)] {
        assert_refuses_all(&open(builder));
    }
    secret.assert_readable_in(&open(with_key(EARLIER)));
}

#[test]
fn a_row_that_does_not_decrypt_fails_the_commit_of_a_closure_that_carries_on() {
    let directory = scratch();
    put(&with_key(EARLIER).open(&directory).unwrap(), "alice", "90");
    let store = with_key(CURRENT).open(&directory).unwrap();
    assert_needs_key(row(&store, "alice"));
    let reset = claimed(claim(&store.tenant("bank").unwrap(), "reset")).complete_with(|tx| {
        let balance = tx.get("cards", "alice").ok().flatten().unwrap_or_default();
        tx.put("cards", "alice", balance).map(|()| "")
    });
    assert_needs_key(reset.blocking());
    drop(store);
    assert_eq!(row(&with_key(EARLIER).open(&directory).unwrap(), "alice").unwrap().unwrap(), b"90");
}

#[test]
fn ciphertext_that_is_moved_is_an_error() {
    let root = scratch();
    let (store, export) = (root.path().join("store"), root.path().join("export"));
    let open = || with_key(EARLIER).open(&store).unwrap();
    let import = |file: &Path| drop(tool([&"import", &store, &file, &"--json"]).json());
    Secret::new().store_in(&open(), &root.path().join("log"));
    put(&open(), "alice", "90");
    tool([&"export", &store, &export, &"--tables", &"--json"]).json();
    assert_ciphertext_cannot_move(&export, import, open);

    let lines = std::fs::read_to_string(&export).unwrap();
    let line = lines.lines().last().unwrap();
    let moved = [("alice", "bob"), ("cards", "debts"), ("bank", "shop")];
    let moved = moved.map(|(from, to)| line.replace(&format!("{from:?}"), &format!("{to:?}")));
    std::fs::write(&export, moved.join("\n")).unwrap();
    import(&export);
    let store = open();
    for (tenant, table, key) in
        [("bank", "cards", "bob"), ("bank", "debts", "alice"), ("shop", "cards", "alice")]
    {
        let read = store.tenant(tenant).unwrap().table(table).get(key).blocking();
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Damaged);
    }
}

#[test]
fn keys_rotate_and_an_import_with_the_keys_encrypts_everything_anew() {
    let (root, old, new) = (scratch(), Secret::new(), Secret::new());
    let path = |name| root.path().join(name);
    put(&Store::open(path("store")).unwrap(), "clear", &old.0);
    new.store_in(&with_key(EARLIER).open(path("store")).unwrap(), &path("log"));
    put(&with_key(EARLIER).open(path("store")).unwrap(), "earlier", &new.0);

    let rotated = Store::builder().encryption(Keyring::new(CURRENT).retired(EARLIER));
    let store = rotated.open(path("store")).unwrap();
    new.assert_readable_in(&store);
    assert_eq!(result_of(&store.tenant("bank").unwrap(), "clear").unwrap(), old.0.as_bytes());
    drop(store);

    let keys = key_file(root.path(), &[CURRENT, EARLIER]);
    tool([&"export", &path("store"), &path("export"), &"--tables", &"--json"]).json();
    tool([&"import", &path("new"), &path("export"), &"--key-file", &keys, &"--json"]).json();
    assert_eq!(old.found_in(path("new")), "");
    let lacking = key_file(root.path(), &[CURRENT]);
    tool([&"import", &path("half"), &path("export"), &"--key-file", &lacking])
        .assert_failed(7, "9 values did not decrypt");
    let store = with_key(CURRENT).open(path("new")).unwrap();
    new.assert_readable_in(&store);
    assert_eq!(row(&store, "clear").unwrap().unwrap(), old.0.as_bytes());
    assert_eq!(row(&store, "earlier").unwrap().unwrap(), new.0.as_bytes());
}

#[test]
fn no_nonce_repeats_within_or_across_openings() {
    let nonces_of_one_opening = |_| {
        let store = with_key(CURRENT).in_memory().unwrap();
        fill(&store.tenant("shop").unwrap(), 0..500, b"");
        let records = store.export(None).blocking().unwrap().records.into_iter();
        records.map(|it| onceward::internal::Snapshot::from(it).0.payload()[..12].to_vec())
    };
    assert_eq!(
        std::collections::BTreeSet::from_iter((0..2).flat_map(nonces_of_one_opening)).len(),
        1000
    );
}

#[test]
fn a_reconciler_goes_on_past_a_key_that_does_not_decrypt() {
    let directory = scratch();
    for (key, name) in [(EARLIER, "a"), (CURRENT, "b"), (EARLIER, "c")] {
        let tenant = with_key(key).open(&directory).unwrap().tenant("shop").unwrap();
        drop(tenant.claim(name, fingerprint()).store_request("book").blocking());
    }
    let store = with_key(CURRENT).open(&directory).unwrap();
    let mut reconciler = store.reconciler().backoff(Duration::ZERO, HOUR);
    let found: Vec<_> = (0..3).filter_map(|_| reconciler.next_blocking().ok()).collect();
    assert!(matches!(&found[..], [Work::Finish(it)] if it.as_attempt().request() == Some(b"book")));
}

#[test]
fn values_that_look_like_ciphertext_or_fill_the_limit_come_back_as_they_were() {
    let marked = [&b"\0onceward value\0\x01"[..], &[7; 60]].concat();
    for (builder, is_encrypted) in [(Store::builder(), false), (with_key(EARLIER), true)] {
        let store = builder.max_result_bytes(marked.len()).in_memory().unwrap();
        for (key, value) in [("marked", &marked[..]), ("mark", &marked[..16]), ("empty", b"")] {
            put(&store, key, value);
            assert_eq!(row(&store, key).unwrap().unwrap(), value);
        }
        let keyless = Store::builder().max_result_bytes(marked.len()).in_memory().unwrap();
        let records = store.export(None).blocking().unwrap().records;
        assert_eq!(keyless.import(records.clone()).blocking().unwrap().inserted, 3);
        let arrived = keyless.export(None).blocking().unwrap().records;
        assert!(arrived.iter().all(|record| record.is_readable() != is_encrypted));
        let with_another_key = with_key(CURRENT).in_memory().unwrap();
        with_another_key.import(records).blocking().unwrap();
        assert_eq!(result_of(&with_another_key.tenant("bank").unwrap(), "marked").unwrap(), marked);
    }
}

#[test]
fn the_tool_shows_a_result_only_with_the_key_in_a_file() {
    let (root, secret) = (scratch(), Secret::new());
    let store = root.path().join("store");
    // A running service does not lend the tool its keys.
    let service = with_key(EARLIER).admin_socket(true).open(&store).unwrap();
    secret.store_in(&service, &root.path().join("log"));
    let shown = tool([&"get", &store, &"shop", &"completed", &"--json"]).json();
    assert_eq!(shown[0]["encrypted_with"], EARLIER_ID);
    tool([&"get", &store, &"shop", &"completed", &"--show-result"]).assert_failed(1, EARLIER_ID);
    let get = |keys: &Path| {
        tool([
            &"get",
            &store,
            &"shop",
            &"completed",
            &"--show-result",
            &"--json",
            &"--key-file",
            &keys,
        ])
    };
    get(&key_file(root.path(), &[CURRENT])).assert_failed(1, EARLIER_ID);

    let (file, key) = (root.path().join("saved"), hex::encode(EARLIER));
    let saved = |text: &[u8]| {
        std::fs::write(&file, text).unwrap();
        get(&file)
    };
    let untidy = format!("\u{feff}# keys\r\n\r\n {} \r\n{key}\r\n", hex::encode_upper([0xab; 32]));
    assert_eq!(saved(untidy.as_bytes()).json()[0]["result"], Value::from(&*secret.0));
    let cut = saved(format!("\n{}", &key[1..]).as_bytes());
    cut.assert_failed(2, "line 2 is not 64 hex digits");
    assert!(!cut.err.contains(&key[1..]));
    saved(b"\n").assert_failed(2, "holds no key");
    saved(&[0xff; 32]).assert_failed(2, "write keys in hex");
    let printed = format!("{:?}", with_key(EARLIER));
    assert!(printed.contains(EARLIER_ID) && !printed.contains("1, 1") && !printed.contains("0101"));

    drop(service);
    let resolve = [
        "resolve",
        store.to_str().unwrap(),
        "shop",
        "bare",
        "--fail",
        "--raw",
        "--result=no",
        "--dry-run",
    ];
    tool(resolve.each_ref().map(|word| word as _)).assert_failed(1, "--key-file");
}

mod conformance {
    fn open(builder: onceward::Builder) -> onceward::Store {
        builder.encryption(onceward::Keyring::new(super::CURRENT)).in_memory().unwrap()
    }

    onceward_testkit::conformance_tests!(open);
}
