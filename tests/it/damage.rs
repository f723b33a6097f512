//! Damage is an error, never a store with a hole.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use onceward::{ErrorKind, ManualClock, Store, internal};
use onceward_testkit::claimed;
use onceward_testkit::damage::{Ending, FILE_KINDS, Specimen, Verdict, flip_bits};
use onceward_testkit::dice::Dice;
use onceward_testkit::disk::{Fault, Operation, SimDisk};

use crate::support::*;

fn offset_of(haystack: &[u8], needle: &str) -> usize {
    haystack.windows(needle.len()).position(|window| window == needle.as_bytes()).unwrap()
}

/// Inverts bits in the first byte of `text`, in each file of this kind that holds it.
fn rot(disk: &SimDisk, kind: &str, text: &str, mask: u8) {
    let holds =
        |name: &String| disk.contents(name).windows(text.len()).any(|it| it == text.as_bytes());
    let names: Vec<_> =
        disk.names().into_iter().filter(|name| name.starts_with(kind) && holds(name)).collect();
    assert!(!names.is_empty());
    names.iter().for_each(|name| disk.flip(name, offset_of(&disk.contents(name), text), mask));
}

#[test]
fn flipped_bits_give_the_right_answer_or_an_error() {
    let verdicts = flip_bits(0, 400);
    assert!(
        [Verdict::Unharmed, Verdict::Refused, Verdict::SomeErrors]
            .iter()
            .all(|verdict| verdicts[verdict] > 20),
        "{verdicts:?}"
    );
}

#[test]
fn rot_in_any_synced_group_is_damage_even_in_the_last() {
    let specimen = Specimen::new(Ending::Killed);
    let journal = specimen.disk.contents("journal");
    for key in [80, 101, 119] {
        let disk = specimen.disk.fork();
        disk.flip("journal", offset_of(&journal, &format!("result {key};")), 1);
        assert_eq!(specimen.examine(&disk), Verdict::Refused);
    }
}

#[test]
fn a_rotten_record_fails_only_its_own_key() {
    let disk = SimDisk::new(0);
    let tenant = on_simulated_disk(&disk).unwrap().tenant("shop").unwrap();
    (0..100).for_each(|key| complete(&tenant, [key], format!("result {key};")));
    drop(tenant);
    rot(&disk, "results-", "result 10;", 1);
    let tenant = on_simulated_disk(&disk).unwrap().tenant("shop").unwrap();
    assert_eq!(claim(&tenant, [10]).unwrap_err().kind(), ErrorKind::Damaged);
    assert!((0..100).all(|key| key == 10
        || result_of(&tenant, [key]).unwrap() == format!("result {key};").as_bytes()));
}

#[test]
fn a_failed_read_of_a_record_fails_only_that_call() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    complete(&tenant, "key", "done");
    store.sweep().blocking().unwrap();
    disk.set_hook(|_, file| file.starts_with("results-").then_some(Fault::Fail));
    let error = claim(&tenant, "key").unwrap_err();
    assert_eq!((error.kind(), error.store_stopped()), (ErrorKind::Io, false));
    disk.set_hook(|_, _| None);
    assert_eq!(result_of(&tenant, "key").unwrap(), b"done");
}

#[test]
fn an_archive_file_that_is_missing_or_shorter_is_refused() {
    let specimen = Specimen::new(Ending::Closed);
    for name in specimen.disk.names().iter().filter(|name| name.starts_with("results-")) {
        let whole = specimen.disk.contents(name);
        for replacement in [None, Some(&whole[..whole.len() - 1])] {
            let disk = specimen.disk.fork();
            disk.replace(name, replacement);
            assert_eq!(specimen.examine(&disk), Verdict::Refused);
        }
    }
}

#[test]
fn a_file_that_is_truncated_removed_older_or_foreign_is_refused() {
    let foreign = SimDisk::new(0);
    drop(on_simulated_disk(&foreign));
    for ending in [Ending::Closed, Ending::Killed] {
        let specimen = Specimen::new(ending);
        assert_eq!(specimen.examine(&specimen.disk.fork()), Verdict::Unharmed);
        for name in ["journal", "catalog"] {
            let (whole, older, foreign) = (
                specimen.disk.contents(name),
                specimen.older.contents(name),
                foreign.contents(name),
            );
            let replacements = [
                None,
                Some(&[][..]),
                Some(&whole[..8192]),
                Some(&whole[..whole.len() / 8]),
                Some(&older),
                Some(&foreign),
            ];
            for (index, replacement) in replacements.into_iter().enumerate() {
                let disk = specimen.disk.fork();
                disk.replace(name, replacement);
                assert_eq!(specimen.examine(&disk), Verdict::Refused, "{ending:?} {name} {index}");
            }
        }
    }
}

#[test]
fn salvage_saves_all_that_the_damage_did_not_touch() {
    for ending in [Ending::Closed, Ending::Killed] {
        let specimen = Specimen::new(ending);
        let (whole, lacking) = specimen.salvage(&specimen.disk);
        assert_eq!((whole.records, whole.rows, whole.losses, lacking), (96, 24, vec![], 0));

        let disk = specimen.disk.fork();
        rot(&disk, "results-", "result 10;", 1);
        let (report, lacking) = specimen.salvage(&disk);
        assert_eq!((report.lost_records, report.records, lacking), (1, 95, 1));
        assert!(report.losses[0].contains("tenant \"a\""), "{report:?}");

        let disk = specimen.disk.fork();
        disk.replace("catalog", None);
        assert_eq!(specimen.salvage(&disk).0.records, 96);
    }
    let specimen = Specimen::new(Ending::Killed);
    for key in [80, 101, 119] {
        let disk = specimen.disk.fork();
        disk.flip("journal", offset_of(&disk.contents("journal"), &format!("result {key};")), 1);
        assert_eq!(specimen.salvage(&disk).1, 1);
    }
}

#[test]
fn salvage_reads_around_a_bad_sector_of_the_journal() {
    let specimen = Specimen::new(Ending::Killed);
    let (disk, reads) = (specimen.disk.fork(), AtomicU32::new(0));
    // After its size, its header and two tries at the whole ring, it is read sector by sector.
    disk.set_hook(move |operation, file| {
        let is_journal = (operation, file) == (Operation::Read, "journal");
        (is_journal && matches!(reads.fetch_add(1, SeqCst), 2 | 3 | 131)).then_some(Fault::Fail)
    });
    let (report, lacking) = specimen.salvage(&disk);
    assert_eq!((report.losses.len(), lacking), (1, 0));
}

#[test]
fn salvage_admits_each_loss() {
    onceward_engine::hush_redb_panics();
    let specimens = [Ending::Closed, Ending::Killed].map(Specimen::new);
    let with_losses = (0..150).filter(|&seed| {
        let specimen = &specimens[seed as usize % 2];
        specimen.salvage(&specimen.mangled(&mut Dice::seeded(seed), &FILE_KINDS)).1 > 0
    });
    assert!(with_losses.count() > 10);
}

#[test]
fn the_reserve_holds_no_data_and_comes_back() {
    let specimen = Specimen::new(Ending::Killed);
    let disk = specimen.disk.fork();
    disk.replace("reserve", None);
    assert_eq!(specimen.examine(&disk), Verdict::Unharmed);
}

/// A store that reads the disk each time, so that rot shows while it is open.
fn uncached(disk: &SimDisk, clock: &ManualClock) -> Store {
    internal::open_in(&Store::builder().clock(clock.clone()), disk, |config| config.cache_bytes = 0)
        .unwrap()
}

#[test]
fn a_row_whose_key_rots_while_open_is_not_taken_for_absent() {
    for mask in [0x80, 0x40] {
        let disk = SimDisk::new(0);
        let store = uncached(&disk, &ManualClock::new());
        let tenant = store.tenant("shop").unwrap();
        let commit = claimed(claim(&tenant, "key")).complete_with(|tx| {
            ["row-a", "row-b", "row-c"].iter().try_for_each(|row| tx.put("t", row, "")).map(|()| "")
        });
        commit.blocking().unwrap();
        store.sweep().blocking().unwrap();
        rot(&disk, "catalog", "row-b", mask);
        assert_eq!(
            tenant.table("t").get("row-b").blocking().unwrap_err().kind(),
            ErrorKind::Damaged
        );
        assert_eq!(
            tenant.table("t").range("row-b".."row-z", 9).blocking().unwrap_err().kind(),
            ErrorKind::Damaged
        );
    }
}

#[test]
fn a_rotten_record_is_swept_like_any_other_once_it_expires() {
    let (disk, clock) = (SimDisk::new(0), ManualClock::new());
    let store = uncached(&disk, &clock);
    let tenant = store.tenant("shop").unwrap();
    complete(&tenant, "key", "a result".repeat(5000));
    store.sweep().blocking().unwrap();
    rot(&disk, "results-", "a result", 1);
    assert_eq!(claim(&tenant, "key").unwrap_err().kind(), ErrorKind::Damaged);

    clock.advance(24 * HOUR);
    store.sweep().blocking().unwrap();
    assert_eq!(tenant.usage().blocking().unwrap(), onceward::Usage::default());
    complete(&tenant, "key", "");
    assert_eq!(store.backup(scratch()).blocking().unwrap(), 1);
}

#[test]
fn a_damaged_store_of_format_1_is_refused_unchanged_and_can_be_salvaged() {
    let disk = onceward_testkit::actions::disk_with_files_of(&crate::fixtures::fixture(1));
    let large: String = (1..40u8).map(char::from).collect();
    rot(&disk, "archive", &large, 1);
    let before = [disk.contents("journal"), disk.contents("archive")];
    let error = crate::fixtures::open(&disk, onceward_engine::Threads::Own).unwrap_err();
    assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains("salvage"), "{error}");
    assert!([disk.contents("journal"), disk.contents("archive")] == before);

    let (copy, config) = (SimDisk::new(0), onceward_testkit::actions::small_salvage_config());
    let report =
        onceward_engine::salvage(disk, &copy, config, &(std::sync::Arc::new(|_, _| {}) as _))
            .unwrap();
    assert!(
        report.lost_records > 0 && report.records + report.lost_records >= 18 && report.rows == 2,
        "{report:?}"
    );
    let store = crate::fixtures::open(&copy, onceward_engine::Threads::Own).unwrap();
    assert_eq!(result_of(&store.tenant("journaled").unwrap(), "completed").unwrap(), b"yes");
}

#[test]
fn a_rotten_record_that_was_replaced_does_not_keep_the_store_from_opening() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    claimed(claim(&tenant, "key")).save_progress("half-way").blocking().unwrap();
    store.sweep().blocking().unwrap();
    onceward_testkit::recovered(claim(&tenant, "key")).complete("done").blocking().unwrap();
    disk.kill();
    rot(&disk, "results-", "half-way", 1);
    assert_eq!(
        result_of(&on_simulated_disk(&disk).unwrap().tenant("shop").unwrap(), "key").unwrap(),
        b"done"
    );
}

#[test]
fn a_salvage_with_an_old_catalog_prefers_newer_results_and_keeps_removed_records_out() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let [tenant, purged] = ["shop", "purged"].map(|name| store.tenant(name).unwrap());
    [&tenant, &purged].into_iter().for_each(|tenant| complete(tenant, "old", "kept"));
    let owner = claimed(claim(&tenant, "key"));
    purged.purge().blocking().unwrap();
    let old_catalog = disk.contents("catalog");
    owner.complete("done").blocking().unwrap();
    drop((store, tenant, purged));
    drop(on_simulated_disk(&disk).unwrap());
    disk.replace("catalog", Some(&old_catalog));

    let (copy, config) = (SimDisk::new(0), onceward_testkit::actions::small_salvage_config());
    onceward_engine::salvage(disk, &copy, config, &(std::sync::Arc::new(|_, _| {}) as _)).unwrap();
    let store = on_simulated_disk(&copy).unwrap();
    assert_eq!(result_of(&store.tenant("shop").unwrap(), "key").unwrap(), b"done");
    assert_eq!(result_of(&store.tenant("purged").unwrap(), "old"), None);
}
