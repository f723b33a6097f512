//! Noticing that the store's files were removed. Writes to a removed file still succeed, and are
//! lost when it is closed.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use onceward_core::Result;
use parking_lot::Mutex;

use super::{Directory, FileId, in_directory};
use crate::base::fault::damaged;

/// The files that the store keeps open, by their names.
pub(crate) struct Presence {
    pub(crate) directory: Arc<dyn Directory>,
    files: Mutex<BTreeMap<&'static str, FileId>>,
}

impl Presence {
    pub(crate) fn of(directory: &dyn Directory, names: &[&'static str]) -> Self {
        let directory = directory.share();
        let identify = |&name: &&'static str| Some((name, directory.file_id(name).ok()?));
        Self { files: Mutex::new(names.iter().filter_map(identify).collect()), directory }
    }

    /// Fails if the next opening would not find one of them. Any other error proves nothing.
    pub(crate) fn check(&self) -> Result<()> {
        use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
        let is_gone = |(name, id): &(&&str, &FileId)| match self.directory.file_id(name) {
            Ok(found) => found != **id,
            Err(error) => matches!(error.kind(), NotFound | StaleNetworkFileHandle),
        };
        let files = self.files.lock();
        let Some((name, _)) = files.iter().find(is_gone) else { return Ok(()) };
        let what = format!("the file {name:?} was removed or replaced while the store was open");
        Err(damaged(self.directory.path(), what))
    }

    /// Puts the file `new` in the place of one of them, durably.
    pub(crate) fn replace(&self, name: &'static str, new: &str) -> Result<()> {
        let (directory, mut files) = (&*self.directory, self.files.lock());
        in_directory(directory, "rename a file in", directory.rename(new, name))?;
        files.remove(name);
        files.extend(directory.file_id(name).ok().map(|id| (name, id)));
        drop(files);
        in_directory(directory, "sync", directory.sync())
    }
}
