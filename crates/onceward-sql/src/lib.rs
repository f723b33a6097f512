//! onceward's PostgreSQL backend, apart from the driver: the table, the statements, and the limit
//! on connections. `onceward-postgres` and `onceward-sqlx` each implement [`Driver`].
//!
//! **Internal.** Anything here may change in any release.

mod batch;
mod client;
mod driver;
mod failure;
mod fitness;
mod limiter;
mod listing;
mod options;
mod rows;
mod schema;
mod server;
mod session;
mod standbys;
mod statements;
pub mod transaction;

pub use driver::{CancelledWait, Cell, Driver, Row, Rows, Statement, Value};
pub use failure::{Failure, describe};
pub use fitness::{Purpose, Unsynced};
pub use options::Options;
pub use session::Session;
