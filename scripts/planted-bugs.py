#!/usr/bin/env python3
"""Plants one bug at a time in a copy of the tree, and reports how soon the simulator catches it."""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).resolve().parent.parent
COPY = ROOT / "target/planted/tree"
ENGINE = "crates/onceward-engine/src/"
POWER_CUTS = ["--power-cuts", "20000"]
BIT_FLIPS = ["--bit-flips", "10000"]
DIRECTORY_SYNC = ("directory.sync()", "Ok(())")
RECYCLE = "self.journal.recycle(meta.checkpoint, backlog.end)?;"
COMMIT = "let (swept, blocks) = self.archive.commit("

BUGS = [
    ("skip the journal's sync", POWER_CUTS,
     [(ENGINE + "journal/commit.rs", "self.file.file.sync().map_err(|error| self.stop(error))?;", "")]),
    ("skip the directory's sync", POWER_CUTS,
     [(ENGINE + "layout.rs", *DIRECTORY_SYNC), (ENGINE + "recovery.rs", *DIRECTORY_SYNC)]),
    ("answer a write before its sync", POWER_CUTS,
     [(ENGINE + "swap.rs", "Applied(now), ticket,", "Applied(now), ticket: Ticket::default(),")]),
    ("answer a read before the sync of what it saw", POWER_CUTS,
     [(ENGINE + "swap.rs", "answer, ticket, wrote: false", "answer, ticket: Ticket::default(), wrote: false")]),
    ("recycle the journal before the checkpoint commits", POWER_CUTS,
     [(ENGINE + "checkpoint.rs", RECYCLE, ""),
      (ENGINE + "checkpoint.rs", COMMIT, RECYCLE.replace("checkpoint", "checkpoint + 1") + COMMIT)]),
    ("skip a journal group's checksum", BIT_FLIPS,
     [(ENGINE + "journal/group.rs", "== group[..8]", "!= [0; 8]")]),
    ("skip an archive row's checksum", BIT_FLIPS,
     [(ENGINE + "archive/row.rs", "stored == checksum(key, value)", "true")]),
    ("skip the check of the owner's version", POWER_CUTS,
     [("crates/onceward-core/src/backend.rs", "record.version.token == next.token", "true")]),
    ("release the key after a 408", ["--services", "10000"],
     [("crates/onceward-http/src/disposition.rs", "307 | 308 | 401", "307 | 308 | 401 | 408")]),
]


def simulate(arguments):
    build = ["cargo", "build", "--quiet", "-p", "onceward-testkit", "--bin", "simulate"]
    subprocess.run(build, cwd=COPY, env={**os.environ, "RUSTFLAGS": "-Awarnings"}, check=True)
    began = time.monotonic()
    run = subprocess.run([COPY / "target/debug/simulate", *arguments], capture_output=True, text=True)
    return run, time.monotonic() - began


shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns("target", ".git"),
                copy_function=shutil.copy, dirs_exist_ok=True)
missed = 0
for name, arguments, edits in BUGS:
    for path, old, new in edits:
        text = (COPY / path).read_text()
        assert old in text, f"{path} no longer holds {old!r}"
        (COPY / path).write_text(text.replace(old, new))
    run, seconds = simulate(arguments)
    seed = re.search(r"--seed (\d+)", run.stderr)
    caught = run.returncode != 0 and seed
    missed += not caught
    print(f"| {name} | {f'seed {seed[1]}' if caught else 'MISSED'} | {seconds:.1f} s |", flush=True)
    for path, _, _ in edits:
        shutil.copy(ROOT / path, COPY / path)
sys.exit(missed)
