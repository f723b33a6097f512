//! Records as an operator sees them: reading, listing, resolving, purging and moving.

mod forget;
mod import;
mod listing;
mod purge;
mod record;
mod resolve;

pub use import::Imported;
pub use listing::{Cursor, Page};
pub use purge::Purged;
pub use record::{Record, Status, StepRecord, StepStatus};
pub use resolve::Resolution;
