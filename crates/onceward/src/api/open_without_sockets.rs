//! What stands in for `open.rs` on Windows.

use std::path::Path;

use onceward_core::{Error, ErrorKind, Result};
use onceward_engine::fs::OsDirectory;

use crate::api::builder::Builder;
use crate::api::store::Store;

pub(super) fn join(_: &Builder, _: OsDirectory) -> Result<Store> {
    Err(Error::new(ErrorKind::Unsupported, "multi_process needs Unix"))
}

/// It does nothing, so that a service which sets the option can still be developed on Windows.
pub(super) fn listen_for_the_tool(_: &Store, _: &Path) -> Result<()> {
    Ok(())
}
