//! Noticing that the store's files were removed. Writes to a removed file still succeed, and are
//! lost when it is closed.

use std::io;
use std::sync::Arc;

use onceward_core::Result;

use crate::base::fault::damaged;
use crate::fs::{Directory, FileId};
use crate::open::layout::{CATALOG, JOURNAL};

/// The files that stay open for the store's whole life, as they were at its opening.
pub(super) struct Presence {
    directory: Arc<dyn Directory>,
    files: Vec<(&'static str, FileId)>,
}

impl Presence {
    pub(super) fn of(directory: &dyn Directory) -> Self {
        let directory = directory.share();
        let identify = |name| Some((name, directory.file_id(name).ok()?));
        Self { files: [JOURNAL, CATALOG].into_iter().filter_map(identify).collect(), directory }
    }

    /// Fails if the next opening would not find one of them. Any other error proves nothing.
    pub(super) fn check(&self) -> Result<()> {
        use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
        let is_gone = |&&(name, id): &&(&str, FileId)| match self.directory.file_id(name) {
            Ok(found) => found != id,
            Err(error) => matches!(error.kind(), NotFound | StaleNetworkFileHandle),
        };
        let Some((name, _)) = self.files.iter().find(is_gone) else { return Ok(()) };
        let what = format!("the file {name:?} was removed or replaced while the store was open");
        Err(damaged(self.directory.path(), what))
    }
}
