#!/usr/bin/env python3
"""Compares the public API, as rustdoc shows it, with tests/public-api.txt.

A line that goes is a break, unless CHANGELOG.md says "`name` is gone" of its function or type.
After an addition or such a removal, record it with --record.
"""

import html
import pathlib
import re
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
RECORDED = ROOT / "tests/public-api.txt"
CRATES = ["onceward", "onceward_actix", "onceward_http", "onceward_postgres", "onceward_redis", "onceward_sqlx"]
SIGNATURE = re.compile(r'class="(?:code-header|rust item-decl|structfield section-header)">(.*?)</(?:h3|h4|pre|code)>', re.S)
# Methods of traits repeat what their `impl` line says, and these traits are the compiler's own.
NOISE = re.compile(r"^fn |^impl\b.* !?(Freeze|UnsafeUnpin|StructuralPartialEq|RefUnwindSafe|UnwindSafe) for")


def signatures(page):
    own_part = re.split(r'id="(?:blanket-implementations|foreign-impls|deref-methods)', page.read_text())[0]
    for found in SIGNATURE.findall(own_part):
        found = re.sub(r"<summary.*?</summary>|<div class=\"docblock.*?</div>", "", found, flags=re.S)
        text = " ".join(html.unescape(re.sub(r"<[^>]*>|§|ⓘ", "", found.replace("<div", " <div"))).split())
        # An enum's variants have lines of their own, so that a new one is an addition.
        text = re.sub(r"(pub enum [^{]*) \{.*", r"\1", text)
        if page.name.startswith("trait.") or not NOISE.search(text):
            yield text


def lacking(lines, among):
    """A non-exhaustive struct may gain fields. Each field has a line of its own, so none goes unnoticed."""

    def essence(line):
        return re.sub(r"(#\[non_exhaustive\]pub struct [^{]*) \{.*", r"\1", line)

    known = set(map(essence, among))
    return sorted(line for line in lines if essence(line) not in known)


def is_announced(line):
    """Whether the changelog says that the line's function, or else its type, is gone."""
    item, function = re.match(r"\w+::(\w+): (?:.*?\bfn (\w+))?", line).groups()
    names = "|".join([item, f"{item}::{function}"] if function else [item])
    return re.search(f"`({names})` is gone", (ROOT / "CHANGELOG.md").read_text())


subprocess.run(["cargo", "doc", "--quiet", "--workspace", "--no-deps", "--lib", "--features", "onceward/encryption"], cwd=ROOT, check=True)
found = {
    f"{crate}::{page.name.split('.')[1]}: {signature}"
    for crate in CRATES
    for page in (ROOT / "target/doc" / crate).glob("*.*.html")
    for signature in signatures(page)
}
recorded = set(RECORDED.read_text().splitlines()) if RECORDED.exists() else set()
gone, new = lacking(recorded, found), lacking(found, recorded)
broken = [line for line in gone if not is_announced(line)]
for line in broken:
    print("broken:", line)
if not broken and "--record" in sys.argv:
    RECORDED.write_text("".join(line + "\n" for line in sorted(recorded.difference(gone).union(new))))
    sys.exit()
for line in new + sorted(set(gone) - set(broken)):
    print("not recorded:", line)
sys.exit(bool(gone or new))
