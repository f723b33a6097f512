//! It is here, and not with the other tests, because it starts this crate's program.

#[test]
fn processes_that_are_closed_killed_and_stopped_break_no_guarantee() {
    let simulate = env!("CARGO_BIN_EXE_simulate");
    let run = std::process::Command::new(simulate).args(["--host-changes", "25"]).output().unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
}
