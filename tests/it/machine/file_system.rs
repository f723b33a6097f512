//! File systems that cannot keep a promise of the store's.

use std::path::Path;
use std::process::Command;

use onceward::{ErrorKind, Store};
use onceward_engine::fs::FileSystem;
use tempfile::TempDir;

use crate::support::*;

fn is_synced(store: onceward::Result<Store>) -> bool {
    store.unwrap().stats().blocking().unwrap().synced
}

#[test]
#[cfg(target_os = "linux")]
fn a_store_on_tmpfs_or_in_memory_is_not_synced() {
    let (disk, tmpfs) = (scratch(), TempDir::new_in("/dev/shm").unwrap());
    assert!(is_synced(Store::open(&disk)));
    assert!(!is_synced(Store::open(&tmpfs)));
    assert!(!is_synced(Store::in_memory()));
}

#[test]
fn each_file_system_whose_lock_stays_on_one_host_is_refused_by_name() {
    const FUSE: u32 = 0x6573_5546;
    let judge = |magic, name: &str| FileSystem::on_linux(magic, || Some(name.into()));
    for (magic, name) in [
        (0x6969, "NFS"),
        (0xff53_4d42, "SMB"),
        (0xfe53_4d42, "SMB"),
        (0x0102_1997, "9p"),
        (FUSE, "fuse.sshfs"),
        (FUSE, "virtiofs"),
    ] {
        let error = judge(magic, name).check_exclusive(Path::new("/keys")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().starts_with(&format!("\"/keys\" is on {name},")), "{error}");
    }
    for (magic, name, expected) in [
        (0xef53, "ext4", FileSystem::Disk),
        (0x794c_7630, "overlay", FileSystem::Disk),
        (FUSE, "fuse.fuse-overlayfs", FileSystem::Disk),
        (0x8584_58f6, "ramfs", FileSystem::Memory),
    ] {
        assert_eq!(judge(magic, name), expected);
        expected.check_exclusive(Path::new("/keys")).unwrap();
    }
}

/// A FUSE mount of a directory. Like each host's mount of an NFS export, it has its own locks on
/// directories.
struct Mount(TempDir);

impl Mount {
    fn of(directory: &Path) -> Self {
        let place = scratch();
        assert!(
            Command::new("bindfs").arg(directory).arg(place.path()).status().unwrap().success()
        );
        Self(place)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("fusermount").arg("-uz").arg(self.0.path()).status();
    }
}

#[test]
#[ignore = "needs bindfs"]
fn a_bindfs_mount_takes_backups_and_opens_a_store_only_if_allowed() {
    let exported = scratch();
    let mount = Mount::of(exported.path());
    let first = Store::open(exported.path().join("keys")).unwrap();
    complete(&first.tenant("shop").unwrap(), "key", "kept");

    let error = Store::open(mount.0.path().join("keys")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("allow_network_file_system"), "{error}");

    let backup = mount.0.path().join("backup");
    assert_eq!(first.backup(&backup).blocking().unwrap(), 1);
    assert_eq!(tool([&"verify", &backup]).code, 0);

    let allowed = Store::builder().allow_network_file_system().open(&backup).unwrap();
    assert_eq!(result_of(&allowed.tenant("shop").unwrap(), "key").unwrap(), b"kept");
}
