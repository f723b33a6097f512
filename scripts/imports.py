#!/usr/bin/env python3
"""Fails if a crate's files do not import one way, so that each can be read after those it needs.

In every crate below, a file names an item by its own path, and not by a re-export of lib.rs. In
LAYERS, a folder imports only from the folders before it. In WITHOUT_CIRCLES, no file leads back to
itself through its imports. Comments, and so the links in docs, do not count.
"""

import graphlib
import pathlib
import re
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
LAYERS = {
    "onceward": ["base", "codec", "processes", "state", "claim", "tables", "run", "records", "reconciler", "api"],
    "onceward-http": ["request", "response", "exchange", "layer", "grpc"],
}
WITHOUT_CIRCLES = ["onceward-cli", "onceward-http", "onceward-redis", "onceward-remote", "onceward-sql"]
COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.S)
# An exported macro has to go through the crate's root, so `$crate` is left out.
PATH_START = re.compile(r"(?<![\w$])(?<!::)(\w+)::")
TOKEN = re.compile(r"\s*(\w+|::|\S)")
INLINE_MODULE = re.compile(r"^(?:pub\S* )?mod (\w+) \{$.*?^\}", re.M | re.S)


def read_paths(code, at):
    """Returns each path that starts at `at`, with braces multiplied out, and where they end."""
    token = TOKEN.match(code, at)
    if token[1] == "{":
        paths = []
        while token[1] != "}":
            inner, at = read_paths(code, token.end())
            paths += inner
            token = re.compile(r"[^,}]*(.)").match(code, at)
        return paths, token.end()
    if not token[1].isidentifier():
        return ([] if token[1] == "}" else [()]), at
    if not code.startswith("::", token.end()):
        return [(token[1],)], token.end()
    rests, end = read_paths(code, token.end() + 2)
    return [(token[1], *rest) for rest in rests], end


def imports(module, files):
    """Yields the line of each path that leads into the crate, and that path from the crate's root."""
    code = COMMENT_OR_LITERAL.sub(lambda found: "\n" * found[0].count("\n"), files[module].read_text())
    inline_modules = list(INLINE_MODULE.finditer(code))
    end = 0
    for start in PATH_START.finditer(code):
        if start.start() < end:
            continue
        paths, end = read_paths(code, start.start())
        if start[1] not in ("crate", "super", "self") and (*module, start[1]) not in files:
            continue
        here = module + tuple(it[1] for it in inline_modules if it.start() < start.start() < it.end())
        for path in paths:
            target = here
            for name in path:
                target = {"crate": (), "super": target[:-1], "self": target}.get(name, (*target, name))
            yield code.count("\n", 0, start.start()) + 1, target


def faults(crate):
    source = ROOT / "crates" / crate / "src"
    files = {}
    for file in sorted(source.rglob("*.rs")):
        module = file.relative_to(source).with_suffix("").parts
        if module not in [("lib",), ("main",)] and module[-1] != "tests":
            files[module[:-1] if module[-1] == "mod" else module] = file
    layers = LAYERS.get(crate, [])
    needs = {file.relative_to(ROOT): set() for file in files.values()}
    for module, file in files.items():
        name = file.relative_to(ROOT)
        if layers and module[0] not in layers:
            yield f"{name}: it is in none of the folders {', '.join(layers)}"
            continue
        later_layers = layers[layers.index(module[0]) + 1:] if layers else []
        for line, target in imports(module, files):
            path = "::".join(("crate", *target))
            while target and target not in files:
                target = target[:-1]
            if not target:
                yield f"{name}:{line}: {path} goes through the crate's root; import it by its own path"
            elif target[0] in later_layers:
                yield f"{name}:{line}: {path} is in {target[0]}, which comes after {module[0]}"
            elif target != module:
                needs[name].add(files[target].relative_to(ROOT))
    if crate in WITHOUT_CIRCLES:
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            yield "a circle: " + " imports ".join(map(str, reversed(error.args[1])))


found = [fault for crate in sorted({*LAYERS, *WITHOUT_CIRCLES}) for fault in faults(crate)]
sys.exit("\n".join(found) or 0)
