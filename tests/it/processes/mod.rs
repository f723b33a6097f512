//! Several processes on one store. Two openings in one process behave as two processes do.

mod changes;
mod model;
mod settings;
mod stalls;

use std::cell::RefCell;
use std::path::Path;

use onceward::{Builder, Store};
use tempfile::TempDir;

use crate::support::*;

pub fn join(directory: impl AsRef<Path>) -> Store {
    Store::builder().multi_process(true).open(directory).unwrap()
}

fn is_guest(store: &Store) -> bool {
    store.stats().blocking().unwrap().is_guest
}

/// A guest of a host with the default settings, which lives until the test's thread ends.
fn guest(builder: Builder) -> Store {
    thread_local!(static HOSTS: RefCell<Vec<(Store, TempDir)>> = RefCell::default());
    let directory = scratch();
    let host = join(&directory);
    let guest = builder.multi_process(true).open(&directory).unwrap();
    assert!(is_guest(&guest));
    HOSTS.with_borrow_mut(|hosts| hosts.push((host, directory)));
    guest
}

mod conformance {
    onceward_testkit::conformance_tests!(super::guest);
}

mod encrypted_conformance {
    fn open(builder: onceward::Builder) -> onceward::Store {
        super::guest(builder.encryption(onceward::Keyring::new([7; 32])))
    }

    onceward_testkit::conformance_tests!(open);
}
