//! PostgreSQL acknowledges only what it will keep, whatever happens to its settings and standbys.

mod failovers;
mod pair;
mod settings;
mod standby;

use super::*;
use crate::shared::postgres::{Route, ask, routes, run};
use crate::support::*;

/// Changes a setting of the whole server, and returns once its sessions have been told.
fn configure(url: &str, setting: &str, value: &str) {
    run(url, &format!("ALTER SYSTEM SET {setting} = '{value}'"));
    run(url, "SELECT pg_reload_conf()");
    eventually(|| ask::<String>(url, &format!("SHOW {setting}")) == value);
}
