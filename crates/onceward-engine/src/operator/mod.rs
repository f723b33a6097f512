//! Work on a whole store: listing, verifying, backing up, compacting and salvaging.

mod backup;
mod compact;
mod keep_doubts;
mod salvage;
mod scan;
mod verify;

use std::sync::Arc;

pub(crate) use backup::backup;
pub use compact::{Compacted, compact};
pub(crate) use keep_doubts::keep_doubts;
pub use salvage::{Salvaged, salvage};
pub(crate) use scan::{scan, scan_rows};
pub use verify::Verified;
pub(crate) use verify::verify;

/// Hears how many records are done, and of how many.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;
