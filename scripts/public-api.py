#!/usr/bin/env python3
"""Has cargo-semver-checks compare the public API with the last release's.

Each break fails the check, unless CHANGELOG.md says of its item that "`Type::name` is gone".
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
WORK = ROOT / "target/public-api"
LAST_RELEASE = "bb0f524"
CRATES = ["onceward", "onceward-actix", "onceward-http", "onceward-postgres", "onceward-redis", "onceward-sqlx"]


def document(tree, name):
    """Builds rustdoc's JSON for all crates at once. The tool would build each one's dependencies apart."""
    flags = "-Z unstable-options --output-format json --document-private-items --document-hidden-items --cap-lints allow"
    settings = {"RUSTC_BOOTSTRAP": "1", "RUSTDOCFLAGS": flags, "CARGO_TARGET_DIR": str(WORK / name)}
    packages = [f"--package={crate}" for crate in CRATES]
    command = ["cargo", "doc", "--quiet", "--locked", "--no-deps", "--lib", "--all-features", *packages]
    subprocess.run(command, cwd=tree, env={**os.environ, **settings}, check=True)
    return lambda crate: WORK / name / "doc" / f"{crate.replace('-', '_')}.json"


shutil.rmtree(WORK / "tree", ignore_errors=True)
(WORK / "tree").mkdir(parents=True)
archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=ROOT, capture_output=True, check=True)
subprocess.run(["tar", "-x"], cwd=WORK / "tree", input=archive.stdout, check=True)
released, current = document(WORK / "tree", "released"), document(ROOT, "current")

gone = re.findall(r"`([\w:]+)` is gone", (ROOT / "CHANGELOG.md").read_text())
failed = False
for crate in CRATES:
    command = ["cargo", "semver-checks", "--baseline-rustdoc", released(crate), "--current-rustdoc", current(crate)]
    run = subprocess.run([*command, "--release-type", "minor", "--color", "never"], cwd=ROOT, capture_output=True, text=True)
    breaks = [line for found in re.findall(r"^Failed in:\n((?:  .*\n)+)", run.stdout, re.M) for line in found.splitlines()]
    is_announced = [any(re.search(rf"\b{name}, previously in", line) for name in gone) for line in breaks]
    if run.returncode != 0 and not (breaks and all(is_announced)):
        print(run.stdout, run.stderr)
        failed = True
sys.exit(failed)
