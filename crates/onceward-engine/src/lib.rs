//! The embedded backend of onceward.
//!
//! **Internal.** Anything here may change in any release: depend on `onceward` instead.
//!
//! A claim goes through `swap` (compare, under its `shard`'s lock) into the shard's `log` and the
//! `journal`, which answers after one sync for a whole group. It is `hot` until a `checkpoint` moves
//! it to the `archive`, where a `lookup` finds it until a `sweep` frees it. `recovery` puts it all
//! back after a crash.

#[cfg(not(unix))]
compile_error!("onceward's embedded store needs a Unix system: it locks and syncs a directory");

mod archive;
mod backend;
mod catalog;
mod checkpoint;
mod config;
mod engine;
mod fault;
pub mod fs;
mod hot;
mod inspect;
#[cfg(test)]
mod interleavings;
mod journal;
mod layout;
mod ledger;
mod log;
mod lookup;
mod pacing;
mod plan;
mod prefetch;
mod recovery;
mod scan;
mod shard;
mod slots;
mod swap;
mod sweep;
mod sync;
mod tables;
mod telemetry;
mod workers;

pub use config::{Config, Durability, Opening, Threads};
pub use engine::{Engine, Step};
pub use inspect::{Progress, Salvaged, Verified, decode_untrusted, hush_redb_panics, salvage};
pub use slots::FORMAT_VERSION;
