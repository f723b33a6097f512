//! No store at all: two writes over pre-written blocks, each with its own sync.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tempfile::TempDir;

use super::{BlockingRequest, Peer};

const BLOCK: [u8; 4096] = [1; 4096];
const BLOCKS: u64 = 3072;

pub struct Ceiling(File, #[allow(dead_code, reason = "held until the end")] TempDir);

impl Default for Ceiling {
    fn default() -> Self {
        let directory = crate::scratch();
        let file = File::create(directory.path().join("log")).expect("a file");
        (0..BLOCKS)
            .try_for_each(|block| file.write_all_at(&BLOCK, block * 4096))
            .and_then(|()| file.sync_all())
            .expect("a write");
        Self(file, directory)
    }
}

impl Peer for Ceiling {
    fn for_thread(&self) -> BlockingRequest<'_> {
        let mut blocks = (0..BLOCKS).cycle();
        Box::new(move |_, _| {
            for block in blocks.by_ref().take(2) {
                self.0
                    .write_all_at(&BLOCK, block * 4096)
                    .and_then(|()| self.0.sync_data())
                    .expect("a write");
            }
        })
    }
}
