//! The operator's tool, as a process.

mod everyday;
mod on_call;
mod passwords;
mod transfer;
mod whole;

use std::path::PathBuf;

use onceward::{Builder, Store};
use onceward_testkit::claimed;

use crate::support::*;

/// A store with a key in each state that outlives a process, and room for more files beside it.
struct Scene {
    root: tempfile::TempDir,
    store: PathBuf,
}

impl Scene {
    fn new() -> Self {
        let root = scratch();
        // Longer than a socket's path may be.
        let scene = Self { store: root.path().join("store".repeat(24)), root };
        let tenant = scene.open(Store::builder()).tenant("shop").unwrap();
        complete(&tenant, "done", "secret receipt");
        complete(&tenant, b"\xff\x1b[2J", b"\xfe");
        claimed(claim(&tenant, "declined")).fail("no").blocking().unwrap();
        claimed(claim(&tenant, "stuck")).save_progress("half").blocking().unwrap();
        scene
    }

    fn open(&self, builder: Builder) -> Store {
        builder.open(&self.store).unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }
}
