//! The embedded backend of onceward.
//!
//! **Internal.** Anything here may change in any release: depend on `onceward` instead.
//!
//! Each folder imports only from those above it. docs/design.md follows a claim, a replay and a
//! recovery through them.
//!
//! | folder | its job |
//! |---|---|
//! | `base` | settings, errors, the clock, locks, telemetry and worker threads |
//! | `fs` | files and directories, and the disk reserve |
//! | `format` | the stored bytes, with no I/O |
//! | `journal` | recent writes: group commit into a ring, and reading it back |
//! | `archive` | older records, in append-only files by expiry |
//! | `catalog` | everything that touches redb |
//! | `tables` | the callers' own rows |
//! | `keyspace` | finding a key, and compare-and-set |
//! | `upkeep` | checkpoints, expiry and cleaning |
//! | `open` | creating, recovering and migrating a store |
//! | `operator` | listing, verifying, backing up, compacting and salvaging |
//! | `engine` | the threads, and the `Backend` trait |

mod archive;
mod base;
mod catalog;
mod engine;
mod format;
pub mod fs;
mod journal;
mod keyspace;
mod open;
mod operator;
mod tables;
mod upkeep;

pub use base::config::{Config, Durability, Opening, Sharing, Threads};
pub use base::identity::Identity;
pub use base::pool::{Pool, spawn};
pub use catalog::hush_redb_panics;
pub use engine::{Engine, Task};
pub use format::{FORMAT_VERSION, decode_untrusted};
pub use open::format_version;
pub use open::layout::{SOCKET, is_foreign};
pub use open::processes;
pub use operator::{Compacted, Progress, Salvaged, Verified, compact, salvage};
pub use tables::{TableRow, TransactionLimits};
