use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use super::*;

#[test]
fn a_backup_under_load_verifies_and_holds_all_that_was_acknowledged_before() {
    let scene = Scene::new();
    let tenant = scene.open(Store::builder().admin_socket(true)).tenant("load").unwrap();
    let (acknowledged, over) = (AtomicU64::new(0), AtomicBool::new(false));
    let (before, backup) = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(SeqCst) {
                let first = acknowledged.load(SeqCst);
                fill(&tenant, first..first + 200, &[7; 300]);
                acknowledged.store(first + 200, SeqCst);
            }
        });
        eventually(|| acknowledged.load(SeqCst) >= 20_000);
        let taken = (
            acknowledged.load(SeqCst),
            tool([&"backup", &scene.store, &scene.path("backup"), &"--json"]),
        );
        over.store(true, SeqCst);
        taken
    });
    let verified = tool([&"verify", &scene.path("backup"), &"--json"]).json();
    assert_eq!(verified[0]["intact_records"], backup.json()[0]["copied_records"]);
    let restored = Store::open(scene.path("backup")).unwrap().tenant("load").unwrap();
    assert!((0..before).all(|key| result_of(&restored, key.to_be_bytes()) == Some(vec![7; 300])));
    tool([&"backup", &scene.store, &scene.path("")]).assert_failed(3, "holds other files");
}

#[test]
fn verify_fails_on_each_kind_of_damage_and_salvage_says_what_is_lost() {
    let (scene, foreign) = (Scene::new(), Scene::new());
    let older = files_in(&scene.store);
    let tenant = scene.open(Store::builder()).tenant("shop").unwrap();
    fill(&tenant, 0..2000, &[7; 300]);
    complete(&tenant, "marked", "marked result");
    let row = claimed(claim(&tenant, "row"))
        .complete_with(|tx| tx.put("t", "k", "marked row").map(|()| ""));
    row.blocking().unwrap();
    drop(tenant);
    assert!(tool([&"export", &scene.store]).err.contains("has table rows"));
    tool([&"backup", &scene.store, &scene.store.join("inside")])
        .assert_failed(2, "inside its store");
    let (whole, foreign) = (files_in(&scene.store), files_in(&foreign.store));
    let flipped = |name: &str, offsets: &[usize]| {
        let mut bytes = whole[name].clone();
        offsets.iter().for_each(|&offset| bytes[offset] ^= 1);
        Some(bytes)
    };
    // Every copy, because pages that redb has freed may hold one too.
    let all = |name: &str, text: &str| -> Vec<usize> {
        let windows = whole[name].windows(text.len()).enumerate();
        windows
            .filter_map(|(offset, window)| (window == text.as_bytes()).then_some(offset))
            .collect()
    };
    let holds_the_mark =
        |name: &&String| name.starts_with("results-") && !all(name, "marked result").is_empty();
    let results = whole.keys().find(holds_the_mark).unwrap().as_str();
    // With the least that a salvage must save of the 2,006 records.
    let damages = [
        (results, flipped(results, &all(results, "marked result")), 2005),
        (results, Some(whole[results][..whole[results].len() - 4097].to_vec()), 1990),
        (results, None, 1),
        ("catalog", flipped("catalog", &all("catalog", "marked row")), 2006),
        ("catalog", flipped("catalog", &[30, 4126]), 2006),
        ("catalog", Some(whole["catalog"][..20_000].to_vec()), 2006),
        ("catalog", Some(older["catalog"].clone()), 2006),
        ("catalog", Some(foreign["catalog"].clone()), 2006),
        ("catalog", None, 2006),
        ("journal", flipped("journal", &[30, 4126]), 2006),
        ("journal", Some(whole["journal"][..40_000].to_vec()), 2006),
        ("journal", Some(older["journal"].clone()), 2006),
        ("journal", Some(foreign["journal"].clone()), 2006),
        ("journal", None, 2006),
    ];
    for (index, (name, contents, saved_min)) in damages.into_iter().enumerate() {
        let path = scene.store.join(name);
        contents.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        tool([&"verify", &scene.store]).assert_failed(4, "damaged");
        let copy = scratch();
        let salvage = tool([&"salvage", &scene.store, &copy.path(), &"--json"]);
        assert_eq!(salvage.code, 4, "damage {index}: {salvage:?}");
        let saved = tool([&"verify", &copy.path(), &"--json"]).json()[0]["intact_records"]
            .as_u64()
            .unwrap();
        assert!(saved >= saved_min, "damage {index}: {salvage:?}");
        fs::write(&path, &whole[name]).unwrap();
    }
}

#[test]
fn compacting_gives_space_back_and_leaves_no_purged_bytes() {
    let scene = Scene::new();
    let gone = scene.open(Store::builder()).tenant("gone").unwrap();
    fill(&gone, 0..4000, &b"private ".repeat(400));
    gone.purge().blocking().unwrap();
    drop(gone);
    let compacted = &tool([&"compact", &scene.store, &"-y", &"--json"]).json()[0];
    assert!(
        compacted["bytes_after"].as_u64().unwrap() + (8 << 20)
            < compacted["bytes_before"].as_u64().unwrap()
    );
    assert!(
        files_in(&scene.store)
            .values()
            .all(|file| !file.windows(8).any(|window| window == b"private "))
    );
    assert!(scene.store.join("reserve").exists());
    assert_eq!(fs::read_dir(scene.root.path()).unwrap().count(), 1);
    assert_eq!(
        result_of(&scene.open(Store::builder()).tenant("shop").unwrap(), "done").unwrap(),
        b"secret receipt"
    );

    fs::write(scene.store.join("notes.txt"), "").unwrap();
    tool([&"compact", &scene.store, &"-y"]).assert_failed(1, "holds other files");
}

#[test]
fn erasing_in_a_store_without_a_service_is_done_at_once_and_is_exported() {
    let (scene, copy) = (Scene::new(), scratch());
    tool([&"erase", &scene.store, &"shop", &"done"]).assert_failed(6, "--yes");
    tool([&"erase", &scene.store, &"shop", &"new", &"-y"]).assert_failed(3, "has no key");
    assert_eq!(
        tool([&"erase", &scene.store, &"shop", &"done", &"-y", &"--json"]).json()[0]["erased"],
        true
    );
    let mut files = files_in(&scene.store).into_values();
    assert!(files.all(|file| !file.windows(6).any(|window| window == b"secret")));
    assert_eq!(tool([&"stats", &scene.store, &"--json"]).json()[0]["pending_erasures"], 0);

    let export = scene.path("export");
    tool([&"export", &scene.store, &export, &"--finished", &"--json"]).json();
    tool([&"import", &copy.path(), &export, &"--json"]).json();
    assert_eq!(
        tool([&"get", &copy.path(), &"shop", &"done", &"--json"]).json()[0]["status"],
        "erased"
    );
    let retry = claim(&Store::open(&copy).unwrap().tenant("shop").unwrap(), "done");
    assert_eq!(retry.unwrap_err().kind(), onceward::ErrorKind::Erased);
}
