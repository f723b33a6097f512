//! `compact`: a tight copy beside the store, which then takes its place in one step.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use onceward::internal::Request;
use onceward_engine::fs::{Directory, OsDirectory};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::json;

use crate::failure::{Exit, Failure, Result};
use crate::target::{Access, Target};
use crate::terminal::Terminal;

const OWN_FILES: [&str; 4] = ["journal", "archive", "reserve", "admin.sock"];

pub(super) fn compact(dir: &Path, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(&dir.to_owned().into(), Access::Write)?;
    if matches!(target, Target::Service(_)) {
        return Err(Exit::Locked.because("a service holds the store: stop it first"));
    }
    let cannot = |error| Failure::of_file("compact", dir, error);
    let dir = dir.canonicalize().map_err(cannot)?;
    let names = OsDirectory::read_only(&dir).list().map_err(cannot)?;
    let parent = dir.parent().unwrap_or(&dir);
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).map_err(cannot);
    if device(parent)? != device(&dir)? || names.iter().any(|name| !OWN_FILES.contains(&&**name)) {
        return Err(Exit::Failed.because(format!(
            "{dir:?} is a mount point or holds other files, so it cannot be swapped: make a \
             backup, which is compact, and move its files in"
        )));
    }
    terminal.confirm(&format!("Replace {dir:?} with a compact copy of itself?"))?;
    let before = allocated(&dir).map_err(cannot)?;
    target.count("sweeping", Request::Sweep)?;
    let copy =
        tempfile::Builder::new().prefix(".onceward-compact").tempdir_in(parent).map_err(cannot)?;
    let copied = target.count("copying", Request::Backup { destination: copy.path().into() })?;
    swap(&dir, copy.path()).map_err(cannot)?;
    drop(target);
    copy.close().map_err(cannot)?;
    terminal.show(vec![
        ("records", json!(copied.records)),
        ("bytes_before", json!(before)),
        ("bytes_after", json!(allocated(&dir).map_err(cannot)?)),
    ])
}

/// Without the reserve, which a store makes anew when it opens.
fn allocated(dir: &Path) -> io::Result<u64> {
    OWN_FILES[..2].iter().map(|name| Ok(dir.join(name).metadata()?.blocks() * 512)).sum()
}

fn swap(dir: &Path, copy: &Path) -> io::Result<()> {
    // The tool may run as root, and the service must still be able to open the store.
    File::create(copy.join(OWN_FILES[2]))?;
    for name in ["", OWN_FILES[0], OWN_FILES[1], OWN_FILES[2]] {
        let (old, new) = (dir.join(name).metadata()?, copy.join(name));
        chown(&new, Some(old.uid()), Some(old.gid()))?;
        fs::set_permissions(&new, old.permissions())?;
        File::open(&new)?.sync_all()?;
    }
    // Held until the swap is durable, so that no claim goes to a store that a crash could undo.
    let _lock = OsDirectory::new(copy).try_lock()?;
    renameat_with(CWD, copy, CWD, dir, RenameFlags::EXCHANGE)?;
    OsDirectory::new(dir).sync()
}
