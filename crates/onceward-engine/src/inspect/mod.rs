//! Whole-store operations for an operator: verify, back up, salvage.

mod backup;
mod salvage;
mod verify;

use std::sync::Arc;

use onceward_core::{Result, codec};
pub use salvage::{Salvaged, salvage};
pub use verify::Verified;

use crate::archive::{Block, Meta, Summary};
use crate::journal;

/// Hears how many records are done, and of how many.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// Feeds bytes to each decoder that normally sits behind a checksum, for fuzzing. Whatever
/// decodes as a block must also be found in it.
pub fn decode_untrusted(bytes: &[u8]) -> Result<()> {
    let _ =
        (journal::entries(bytes), codec::decode::<Summary>(bytes), codec::decode::<Meta>(bytes));
    let block = Block(bytes.to_vec());
    for record in block.records()? {
        let _ = (record.expires_at(), record.usage(), format!("{record:?}"));
        block.find(&record.id)?;
    }
    Ok(())
}

/// Keeps the process quiet about redb's panics on damage, which the engine turns into errors. For
/// programs of our own only: the hook is global.
pub fn hush_redb_panics() {
    static HUSH: std::sync::Once = std::sync::Once::new();
    HUSH.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|location| location.file().contains("/redb-")) {
                report(panic);
            }
        }));
    });
}
