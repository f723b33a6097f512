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
API = "crates/onceward/src/"
HTTP = "crates/onceward-http/src/"
RULES = "crates/onceward-core/src/rules/mod.rs"
POWER_CUTS = ["--power-cuts", "20000"]
CLAIMS_SYNCED = [*POWER_CUTS, "--claims-synced"]
BIT_FLIPS = ["--bit-flips", "10000"]
ACTIONS = ["--actions"]
SERVICES = ["--services", "10000"]
PROCESSES = ["--host-changes", "150"]
UPKEEP = ENGINE + "upkeep/mod.rs"
APPEND = ENGINE + "archive/append.rs"
COMMIT = "self.catalog.commit(meta, |update| {"
RECYCLE = "journal.recycle(meta.commit, meta.cut)?;"

BUGS = [
    ("skip the journal's sync", POWER_CUTS,
     [(ENGINE + "journal/flush.rs", "self.file.file.sync().map_err(|error| self.stop(error))?;", "")]),
    ("skip the directory's sync at creation", POWER_CUTS,
     [(ENGINE + "open/layout.rs", "directory.sync()", "Ok(())"), (APPEND, "archive.directory.sync()", "Ok(())")]),
    ("answer a write before its sync", POWER_CUTS,
     [(ENGINE + "keyspace/mod.rs", "answer, ticket: appended.ticket", "answer, ticket: Ticket::default()")]),
    ("answer a read before the sync of what it saw", POWER_CUTS,
     [(ENGINE + "keyspace/mod.rs", "answer, ticket, appended: None", "answer, ticket: Ticket::default(), appended: None")]),
    ("answer a claim before its sync where only successes may be", CLAIMS_SYNCED,
     [(ENGINE + "journal/mod.rs", "ClaimsSynced if may_be_unsynced =>", "ClaimsSynced =>")]),
    ("answer a later attempt's success before its sync", CLAIMS_SYNCED,
     [("crates/onceward-core/src/machine.rs", "self.replaces().is_none_or(|it| it.unfinished().is_none())", "true")]),
    ("commit the catalog without syncing an archive file", POWER_CUTS, [(APPEND, "tail.handle.sync()?;", "")]),
    ("commit the catalog without syncing a new file's name", POWER_CUTS,
     [(APPEND, "archive.directory.sync()", "Ok(())")]),
    ("append into the last sector of a checkpoint", POWER_CUTS,
     [(APPEND, "tail.written.next_multiple_of(SECTOR_BYTES)", "tail.written")]),
    ("reuse the ring before the catalog commits", POWER_CUTS,
     [(UPKEEP, RECYCLE, ""), (UPKEEP, COMMIT, RECYCLE.replace("commit", "commit + 1") + COMMIT)]),
    ("delete a file before the catalog commits", POWER_CUTS,
     [(UPKEEP, COMMIT, "empty_files.iter().for_each(|&file| archive.retire(file)); archive.delete_retired()?;" + COMMIT)]),
    ("move a key to the index although it has changed", POWER_CUTS,
     [(ENGINE + "keyspace/shard.rs", "recent.number == number", "recent.tag == hash.tag()")]),
    ("leave a replaced record in the directory", POWER_CUTS,
     [(ENGINE + "upkeep/checkpoint.rs", "row.entries[index].kind = Kind::Removed;", "")]),
    ("switch a migration over before its catalog's name is synced", ACTIONS,
     [(ENGINE + "open/migrate.rs", "layout::rename(directory, NEW_CATALOG, CATALOG)",
       "crate::fs::in_directory(directory, \"rename\", directory.rename(NEW_CATALOG, CATALOG))")]),
    ("commit a backup without syncing its files", ACTIONS,
     [(ENGINE + "operator/backup.rs", "file.resize(length).and_then(|()| file.sync())", "file.resize(length)")]),
    ("skip a journal group's checksum", BIT_FLIPS, [(ENGINE + "format/group.rs", "== group[..8]", "!= [0; 8]")]),
    ("skip an archived record's checksum", BIT_FLIPS,
     [(ENGINE + "format/frame.rs", "== *checksum", "!= [0; 8] || *checksum == [0; 8]")]),
    ("skip a catalog row's checksum", BIT_FLIPS,
     [(ENGINE + "catalog/row.rs", "stored == checksum(key, value)", "true")]),
    ("skip the check of the owner's version", POWER_CUTS,
     [("crates/onceward-core/src/backend.rs", "record.version.token == next.token", "true")]),
    ("forget where a replaced record was copied to", POWER_CUTS,
     [(ENGINE + "upkeep/copy.rs", "state.moved.insert(old.location, new.location);", "")]),
    ("leave an erased record in its file", ACTIONS,
     [(ENGINE + "upkeep/checkpoint.rs", "has_erased: change.erases", "has_erased: false")]),
    ("admit a write that the reserve cannot pay for", POWER_CUTS,
     [(ENGINE + "journal/room.rs", "self.reserve_for(queue, cost, demand.priority) <= self.reserve.bytes()", "true")]),
    ("end a live process's claims at a change of host", PROCESSES,
     [(ENGINE + "open/recover.rs", "store.guests.contains(&claim.version.token.process())", "false")]),
    ("take a process without a connection for dead", PROCESSES,
     [(API + "processes/host.rs", "if remove_if_dead(&self.directory, process) {", "if true {")]),
    ("leave a dead guest its claims", ["--host-changes", "1"],
     [(API + "processes/host.rs", "self.engine.end_claims_of(process);", "")]),
    ("take a write's first copy for another's", PROCESSES,
     [(API + "state/sent.rs", "Some(record.version) == self.version", "false")]),
    ("send writes again in the wrong order", PROCESSES,
     [(API + "processes/link.rs", "engine.write(&mut swaps, Caller::Async", "swaps.reverse(); engine.write(&mut swaps, Caller::Async")]),
    ("store a 408 as final", SERVICES,
     [(HTTP + "response/disposition.rs", "408 | 504 => Report::TimedOut", "408 => Report::Refused, 504 => Report::TimedOut")]),
    ("take a status for an answer after a wait", SERVICES,
     [(HTTP + "exchange/run.rs", "let has_waited = observed.has_waited;", "let has_waited = false;")]),
    ("store a failure while a step is open", SERVICES,
     [(HTTP + "exchange/run.rs", "internal::has_open_step(claim)", "false")]),
    ("run a webhook in doubt again", SERVICES,
     [(HTTP + "exchange/settings.rs", "false) => Takeover::Redelivered,", "false) => Takeover::RedeliveredOrInDoubt,")]),
    ("let a key in doubt expire", SERVICES,
     [(API + "api/builder.rs", "unwrap_or(Span::MAX.into())", "unwrap_or(7 * DAY)"),
      (API + "api/builder.rs", "keeps_doubts: self.abandoned_ttl.is_none()", "keeps_doubts: false")]),
    ("make downstream keys at random", SERVICES,
     [(API + "base/downstream.rs", "=> Downstream::Derived", "=> Downstream::Random")]),
    ("run a step again whose error the handler went past", SERVICES,
     [(API + "claim/replay.rs", "(Some(next), _) if next != Event::Ended(index)",
       "(_, None) => return Ok(self.begin(index, now)), (Some(next), _) if next != Event::Ended(index)")]),
    ("end a doubt by turning a later attempt away", SERVICES,
     [(RULES, "Action::TurnAway(ttl) if !work.follows_doubt", "Action::TurnAway(ttl)")]),
    ("keep the downstream keys of a forgotten key", SERVICES,
     [(RULES, "work.downstream = Downstream::AfterForget;", "")]),
]


def simulate(arguments):
    build = ["cargo", "build", "--quiet", "-p", "onceward-testkit", "--bin", "simulate"]
    # Each bug changes a line or two, so these builds are incremental even where CI turns that off.
    settings = {"RUSTFLAGS": "-Awarnings", "CARGO_INCREMENTAL": "1"}
    subprocess.run(build, cwd=COPY, env={**os.environ, **settings}, check=True)
    began = time.monotonic()
    run = subprocess.run([COPY / "target/debug/simulate", *arguments], capture_output=True, text=True)
    return run, time.monotonic() - began


# Files that an earlier run has copied may have been renamed since.
shutil.rmtree(COPY / "crates", ignore_errors=True)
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
