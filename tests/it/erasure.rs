//! The bytes of erased, forgotten and purged results leave an embedded store while it serves.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use onceward::{Durability, ErrorKind, ManualClock, Store, internal};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, fingerprint, recovered, small_config};

use crate::support::*;

fn pending(store: &Store) -> u64 {
    store.stats().blocking().unwrap().pending_erasures
}

#[test]
fn results_leave_the_files_in_the_background_and_their_neighbours_stay() {
    for durability in [Durability::Synced, Durability::Relaxed(HOUR)] {
        let (disk, clock) = (SimDisk::new(0), ManualClock::new());
        let builder = Store::builder().durability(durability).clock(clock.clone());
        let store = internal::open_in(&builder, &disk, small_config).unwrap();
        let [shop, gone] = ["shop", "gone"].map(|name| store.tenant(name).unwrap());
        for place in ["archived", "recent"] {
            store.sweep().blocking().unwrap();
            complete(&shop, format!("{place} erased"), "private");
            complete(&shop, format!("{place} kept"), "a receipt");
            complete(&shop, format!("{place} forgotten"), "private");
            complete(&gone, place, "private");
        }
        for place in ["archived", "recent"] {
            assert!(shop.erase(format!("{place} erased")).blocking().unwrap());
            assert!(shop.forget(format!("{place} forgotten")).blocking().unwrap());
        }
        gone.purge().blocking().unwrap();
        assert!(pending(&store) == 6 && disk.fork().has_in_records(b"private"));
        eventually(|| {
            clock.advance(Duration::from_millis(100));
            pending(&store) == 0
        });
        assert!(!disk.fork().has_in_records(b"private"));
        disk.power_cut();
        let shop =
            internal::open_in(&builder, &disk, small_config).unwrap().tenant("shop").unwrap();
        assert!(!disk.fork().has_in_records(b"private"));
        for place in ["archived", "recent"] {
            assert_eq!(result_of(&shop, format!("{place} kept")).unwrap(), b"a receipt");
            assert_eq!(
                claim(&shop, format!("{place} erased")).unwrap_err().kind(),
                ErrorKind::Erased
            );
        }
    }
}

#[test]
fn an_erasure_waits_through_a_restart_and_for_a_running_backup_and_then_reaches_that_too() {
    let (disk, destination) = (SimDisk::new(0), SimDisk::new(1));
    let store = on_simulated_disk(&disk).unwrap();
    let shop = store.tenant("shop").unwrap();
    ["first", "second"].into_iter().for_each(|key| complete(&shop, key, format!("private {key}")));
    store.sweep().blocking().unwrap();
    shop.erase("first").blocking().unwrap();
    drop((store, shop));

    let (store, (stalls, stalled)) = (on_simulated_disk(&disk).unwrap(), mpsc::sync_channel(0));
    assert_eq!(pending(&store), 1);
    destination.set_hook(move |_, file| {
        let _ = file.starts_with("results-").then(|| (stalls.send(()), stalls.send(())));
        None
    });
    let backup =
        || internal::engine(&store).unwrap().backup(destination.clone(), Arc::new(|_, _| {}));
    let running = backup();
    stalled.recv().unwrap();
    store.tenant("shop").unwrap().erase("second").blocking().unwrap();
    store.sweep().blocking().unwrap();
    assert_eq!(pending(&store), 2);
    drop(stalled);
    internal::block_on(running).unwrap();
    store.sweep().blocking().unwrap();
    assert!(pending(&store) == 0 && !disk.has_in_records(b"private"));
    assert!(destination.has_in_records(b"private second"));
    internal::block_on(backup()).unwrap();
    assert!(!destination.has_in_records(b"private"));
}

#[test]
fn a_damaged_neighbour_keeps_its_file_and_stops_nothing() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let shop = store.tenant("shop").unwrap();
    ["rotten", "erased"].into_iter().for_each(|key| complete(&shop, key, key));
    store.sweep().blocking().unwrap();
    let file = disk.names().into_iter().find(|name| name.starts_with("results-")).unwrap();
    disk.flip(&file, 20, 1);
    shop.erase("erased").blocking().unwrap();
    store.sweep().blocking().unwrap();
    assert_eq!(pending(&store), 1);
    assert_eq!(claim(&shop, "rotten").unwrap_err().kind(), ErrorKind::Damaged);
    complete(&shop, "new", "is taken");
}

#[test]
fn the_earlier_states_of_a_key_go_with_it() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let shop = store.tenant("shop").unwrap();
    let with_request = |key| shop.claim(key, fingerprint()).store_request("private");
    internal::turn_away(claimed(with_request("turned away").blocking())).blocking().unwrap();
    // This neighbour keeps the file, and the longer TTL puts the result in another.
    complete(&shop, "neighbour", "kept");
    store.sweep().blocking().unwrap();
    let later = recovered(with_request("turned away").ttl(999 * HOUR).blocking());
    later.complete("").blocking().unwrap();
    store.sweep().blocking().unwrap();
    assert!(disk.has_in_records(b"private"));
    shop.erase("turned away").blocking().unwrap();
    store.sweep().blocking().unwrap();
    assert!(pending(&store) == 0 && !disk.has_in_records(b"private"));
}

#[test]
fn a_restored_backup_erases_with_no_other_write() {
    let (store, disk, clock) = (Store::in_memory().unwrap(), SimDisk::new(0), ManualClock::new());
    complete(&store.tenant("shop").unwrap(), "key", "private");
    let backup = internal::engine(&store).unwrap().backup(disk.clone(), Arc::new(|_, _| {}));
    internal::block_on(backup).unwrap();
    let restored =
        internal::open_in(&Store::builder().clock(clock.clone()), &disk, small_config).unwrap();
    restored.tenant("shop").unwrap().erase("key").blocking().unwrap();
    eventually(|| {
        clock.advance(Duration::from_millis(100));
        pending(&restored) == 0
    });
    assert!(!disk.has_in_records(b"private"));
}
