//! Drives a store with many callers, and measures it.
#![allow(missing_docs)]

pub mod keys;
pub mod load;
pub mod peers;

/// A directory on the disk of the build, which the system's temporary directory may not be.
pub fn scratch() -> tempfile::TempDir {
    let program = std::env::current_exe().expect("the program's path");
    tempfile::TempDir::new_in(program.parent().expect("its directory"))
        .expect("a scratch directory")
}
