use std::fmt::Write;
use std::process::{Command, Output};

use tempfile::TempDir;

use crate::support::*;

fn consume(directory: &TempDir, input: impl AsRef<[u8]>) -> Output {
    let file = directory.path().join("events.jsonl");
    std::fs::write(&file, input).unwrap();
    Command::new(env!("CARGO_BIN_EXE_consumer"))
        .arg("--data")
        .arg(directory.path().join("store"))
        .arg(file)
        .output()
        .unwrap()
}

fn last_line(output: &Output) -> &str {
    std::str::from_utf8(&output.stdout).unwrap().lines().last().unwrap()
}

#[test]
fn the_sample_shows_a_run_a_replay_and_a_mismatch() {
    let output = Command::new(env!("CARGO_BIN_EXE_consumer")).output().unwrap();
    assert_eq!(last_line(&output), "executed=1 replayed=1 mismatched=1");
}

#[test]
fn two_hundred_thousand_events_run_once_each() {
    let (directory, mut input) = (scratch(), String::new());
    let mut event = |id: u32, amount: u32| {
        writeln!(input, r#"{{"tenant":"t{}","id":"{}","body":{{"n":{amount}}}}}"#, id % 7, id / 7)
            .unwrap()
    };
    for id in 0..120_000 {
        event(id, id);
        match id % 12 {
            // Close behind, so that it races with the original.
            0..4 => event(id, id),
            4..7 => event(id / 2 / 12 * 12, id / 2 / 12 * 12),
            7 => event(id, 0),
            _ => {}
        }
    }
    assert_eq!(
        last_line(&consume(&directory, &input)),
        "executed=120000 replayed=70000 mismatched=10000"
    );
    assert_eq!(
        last_line(&consume(&directory, &input)),
        "executed=0 replayed=190000 mismatched=10000"
    );
}

#[test]
fn a_file_as_people_save_it_gives_the_same_counts() {
    let directory = scratch();
    let clean = "{\"tenant\":\"t\",\"id\":\"1\",\"body\":{\"a\":1,\"b\":2}}\n{\"tenant\":\"t\",\"id\":\"2\",\"body\":\"x\"}\n";
    assert_eq!(last_line(&consume(&directory, clean)), "executed=2 replayed=0 mismatched=0");
    let messy = "\u{feff}{\"id\": 1, \"tenant\": \"t\", \"body\": {\"b\": 2, \"a\": 1}}\r\n\r\n  \r\n{\"tenant\":\"t\",\"id\":\"2\",\"body\":\"x\"}";
    assert_eq!(last_line(&consume(&directory, messy)), "executed=0 replayed=2 mismatched=0");
}

#[test]
fn bad_lines_are_named_and_the_rest_is_handled() {
    let input = b"not json\n{\"tenant\":\"t\",\"id\":\"1\",\"body\":1}\n{\"tenant\":\"t\",\"id\":\"\",\"body\":1}\n\xff\n{\"id\":\"2\",\"body\":1}\n";
    let output = consume(&scratch(), input);
    assert_eq!(
        (last_line(&output), output.status.code()),
        ("executed=1 replayed=0 mismatched=0", Some(1))
    );
    let errors = String::from_utf8(output.stderr).unwrap();
    for expected in [
        "line 1: expected",
        "line 3: the key is empty",
        "line 4: ",
        "line 5: missing field `tenant`",
    ] {
        assert!(errors.contains(expected), "{errors}");
    }
}
