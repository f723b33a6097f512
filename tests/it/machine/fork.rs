//! Handles in a forked child. The program `forking` does the checks, because a fork of this process
//! would share the locks of other tests' stores.

use std::ffi::OsStr;
use std::process::Command;

use crate::support::*;

fn run_forking(store: impl AsRef<OsStr>) {
    for child in ["drops", "calls"] {
        let mut forking = Command::new(env!("CARGO_BIN_EXE_forking"));
        let output = forking.arg(&store).arg(child).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "when the child {child}: {errors}");
    }
}

#[test]
fn a_forked_child_is_refused_and_leaves_an_embedded_store_alone() {
    let directory = scratch();
    run_forking(directory.path());
}

mod shared {
    #[test]
    #[ignore = "needs servers"]
    fn a_forked_child_is_refused_and_leaves_a_server_alone() {
        for variable in ["ONCEWARD_POSTGRES_URL", "ONCEWARD_REDIS_URL"] {
            super::run_forking(std::env::var(variable).unwrap());
        }
    }
}
