use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use onceward::{ErrorKind, Store};

use crate::support::*;

#[test]
fn a_new_store_is_private_and_small() {
    let parent = scratch();
    let directory = parent.path().join("data/keys");
    let _store = Store::open(&directory).unwrap();
    assert_eq!(fs::metadata(&directory).unwrap().permissions().mode() & 0o777, 0o700);
    let files: Vec<_> =
        fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().metadata().unwrap()).collect();
    assert!(files.iter().all(|file| file.permissions().mode() & 0o077 == 0));
    assert!(
        files.iter().map(|file| file.len().max(file.blocks() * 512)).sum::<u64>() <= 32_000_000
    );
}

#[test]
fn a_second_opener_is_refused_or_waits() {
    let directory = scratch();
    let first = Store::open(&directory).unwrap();
    for wait in [Duration::ZERO, Duration::from_millis(50)] {
        let error = Store::builder().lock_wait(wait).open(&directory).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Locked);
        assert!(error.to_string().contains(directory.path().to_str().unwrap()), "{error}");
    }
    std::thread::scope(|scope| {
        let second = scope.spawn(|| Store::builder().lock_wait(Duration::MAX).open(&directory));
        complete(&first.tenant("shop").unwrap(), "key", "from the first");
        drop(first);
        assert_eq!(
            result_of(&second.join().unwrap().unwrap().tenant("shop").unwrap(), "key").unwrap(),
            b"from the first"
        );
    });
}

#[test]
fn a_directory_with_other_files_is_refused_untouched() {
    for names in
        [&["notes.txt"][..], &["journal"], &["archive", "notes.txt"], &["journal", "archive"]]
    {
        let directory = scratch();
        names
            .iter()
            .for_each(|name| fs::write(directory.path().join(name), "mine".repeat(5000)).unwrap());
        let before = files_in(&directory);
        let kind = Store::open(&directory).unwrap_err().kind();
        assert_eq!(
            kind,
            if names == ["notes.txt"] { ErrorKind::NotAStore } else { ErrorKind::Damaged }
        );
        assert!(files_in(&directory) == before, "{names:?}");
    }
}

#[test]
fn the_root_of_a_fresh_volume_is_empty_enough() {
    let directory = scratch();
    fs::create_dir(directory.path().join("lost+found")).unwrap();
    complete(&Store::open(&directory).unwrap().tenant("shop").unwrap(), "key", "");
}

#[test]
fn a_file_in_place_of_the_directory_is_named() {
    let parent = scratch();
    let path = parent.path().join("file");
    fs::write(&path, "mine").unwrap();
    assert!(Store::open(&path).unwrap_err().to_string().contains(path.to_str().unwrap()));
    assert_eq!(fs::read(&path).unwrap(), b"mine");
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let directory = scratch();
    drop(Store::open(&directory).unwrap());
    let path = directory.path().join("journal");
    let mut journal = fs::read(&path).unwrap();
    journal[16..20].copy_from_slice(&(onceward_engine::FORMAT_VERSION + 1).to_le_bytes());
    let checksum = twox_hash::XxHash3_64::oneshot(&journal[..4088]);
    journal[4088..4096].copy_from_slice(&checksum.to_le_bytes());
    fs::write(&path, journal).unwrap();

    let before = files_in(&directory);
    assert_eq!(Store::open(&directory).unwrap_err().kind(), ErrorKind::NewerFormat);
    assert!(files_in(&directory) == before);
}

#[test]
fn a_missing_store_is_an_error_if_it_may_not_be_created() {
    let volume = scratch();
    let open = |path: &std::path::Path| Store::builder().create(false).open(path);
    for path in [volume.path(), &volume.path().join("keys")] {
        assert_eq!(open(path).unwrap_err().kind(), ErrorKind::NotAStore);
    }
    assert!(files_in(&volume).is_empty());
    complete(&Store::open(&volume).unwrap().tenant("shop").unwrap(), "key", "kept");
    assert_eq!(
        result_of(&open(volume.path()).unwrap().tenant("shop").unwrap(), "key").unwrap(),
        b"kept"
    );
}

#[test]
fn an_open_store_follows_its_directory_when_that_is_renamed() {
    let parent = scratch();
    let [old, new] = ["old", "new"].map(|name| parent.path().join(name));
    let store = Store::open(&old).unwrap();
    fs::rename(&old, &new).unwrap();
    complete(&store.tenant("shop").unwrap(), "key", "moved");
    store.close().blocking().unwrap();
    assert_eq!(
        result_of(&Store::open(&new).unwrap().tenant("shop").unwrap(), "key").unwrap(),
        b"moved"
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_store_of_hundreds_of_files_keeps_few_of_them_open() {
    let directory = scratch();
    let files = onceward_engine::fs::OsDirectory::new(directory.path());
    let open = || {
        onceward::internal::open_in(&Store::builder(), &files, |config| config.file_bytes_max = 1)
    };
    fill(&open().unwrap().tenant("shop").unwrap(), 0..300, b"done");
    let tenant = open().unwrap().tenant("shop").unwrap();
    assert!((0..300u64).all(|key| result_of(&tenant, key.to_be_bytes()).is_some()));
    let links =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    let descriptors = links.filter(|link| link.starts_with(&directory)).count();
    assert!(files_in(&directory).len() > 300 && (96..110).contains(&descriptors), "{descriptors}");
}
