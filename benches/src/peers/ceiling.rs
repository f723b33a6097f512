//! No store at all: two writes over pre-written blocks.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tempfile::TempDir;

use super::{BlockingRequest, Peer};

const BLOCK: [u8; 4096] = [1; 4096];
const FILE_BYTES: u64 = 12 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    /// A block each, with its own sync.
    Synced,
    /// 256 bytes each, and never synced.
    Unsynced,
}

pub struct Ceiling(File, Writes, #[allow(dead_code, reason = "held until the end")] TempDir);

impl Ceiling {
    pub fn new(writes: Writes) -> Self {
        let directory = crate::scratch();
        let file = File::create(directory.path().join("log")).expect("a file");
        (0..FILE_BYTES)
            .step_by(BLOCK.len())
            .try_for_each(|offset| file.write_all_at(&BLOCK, offset))
            .and_then(|()| file.sync_all())
            .expect("a write");
        Self(file, writes, directory)
    }
}

impl Peer for Ceiling {
    fn for_thread(&self) -> BlockingRequest<'_> {
        let bytes = if self.1 == Writes::Synced { &BLOCK } else { &BLOCK[..256] };
        let mut offsets = (0..FILE_BYTES).step_by(bytes.len()).cycle();
        Box::new(move |_, _| {
            for offset in offsets.by_ref().take(2) {
                self.0.write_all_at(bytes, offset).expect("a write");
                if self.1 == Writes::Synced {
                    self.0.sync_data().expect("a sync");
                }
            }
        })
    }
}
