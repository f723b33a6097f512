//! Damage is an error, never a store with a hole.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use onceward::{ErrorKind, ManualClock, Store, internal};
use onceward_testkit::claimed;
use onceward_testkit::damage::{Ending, Specimen, Verdict, flip_bits};
use onceward_testkit::dice::Dice;
use onceward_testkit::disk::{Fault, Operation, SimDisk};

use crate::support::*;

fn offset_of(haystack: &[u8], needle: &str) -> usize {
    haystack.windows(needle.len()).position(|window| window == needle.as_bytes()).unwrap()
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
fn a_rotten_block_fails_only_its_own_keys() {
    let specimen = Specimen::new(Ending::Closed);
    let disk = specimen.disk.fork();
    disk.flip("archive", offset_of(&disk.contents("archive"), "result 10;"), 1);
    assert_eq!(specimen.examine(&disk), Verdict::SomeErrors);
}

#[test]
fn a_file_that_is_truncated_removed_older_or_foreign_is_refused() {
    let foreign = SimDisk::new(0);
    drop(on_simulated_disk(&foreign));
    for ending in [Ending::Closed, Ending::Killed] {
        let specimen = Specimen::new(ending);
        assert_eq!(specimen.examine(&specimen.disk.fork()), Verdict::Unharmed);
        for name in ["journal", "archive"] {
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
        disk.flip("archive", offset_of(&disk.contents("archive"), "result 10;"), 1);
        let (report, lacking) = specimen.salvage(&disk);
        assert!((1..=8).contains(&lacking), "one block holds {lacking} keys");
        assert_eq!((report.lost_records, report.records), (lacking as u64, 96 - lacking as u64));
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
    // After the header, the ring is read whole and then sector by sector.
    disk.set_hook(move |operation, file| {
        let is_journal = (operation, file) == (Operation::Read, "journal");
        (is_journal && matches!(reads.fetch_add(1, SeqCst), 1 | 129)).then_some(Fault::Fail)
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
        specimen.salvage(&specimen.mangled(&mut Dice::seeded(seed), &["archive", "journal"])).1 > 0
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
        disk.flip("archive", offset_of(&disk.contents("archive"), "row-b"), mask);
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
fn a_rotten_block_is_swept_like_any_other_once_it_expires() {
    let (disk, clock) = (SimDisk::new(0), ManualClock::new());
    let store = uncached(&disk, &clock);
    let tenant = store.tenant("shop").unwrap();
    complete(&tenant, "key", "a result".repeat(5000));
    store.sweep().blocking().unwrap();
    disk.flip("archive", offset_of(&disk.contents("archive"), "a result"), 1);
    assert_eq!(claim(&tenant, "key").unwrap_err().kind(), ErrorKind::Damaged);

    clock.advance(24 * HOUR);
    store.sweep().blocking().unwrap();
    assert_eq!(tenant.usage().blocking().unwrap(), onceward::Usage::default());
    complete(&tenant, "key", "");
    assert_eq!(store.backup(scratch()).blocking().unwrap(), 1);
}
