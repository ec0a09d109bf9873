"""Compare each function of PyTorch's merged units with the same function of the files compiled apart.

Run it in a build folder that has units.json. A CUDA function is compared by its PTX. A C++ function is
compared by what it calls when nothing is inlined. The exit status is 1 if any differs.
"""

import argparse
import difflib
import gzip
import hashlib
import json
import math
import os
import random
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LAUNCHER = runpy.run_path(str(Path(__file__).parents[1] / "recipes/pytorch/compile_unit.py"))
KEPT = Path("compared")
# GCC leaves out the clean-up around a call once it has seen that the callee cannot throw, which depends
# on the order of the code. The second flag keeps every clean-up.
_HOST_FLAGS = ["-O0", "-fnon-call-exceptions", "-w", "-Wfatal-errors"]
# By name. Several functions may have one, once the numbers that depend on the unit are left out of it.
Functions = dict[str, set[str]]

_PTX_FUNCTION = re.compile(
    r"^[.\w ]*\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)([^{};]*\{\n.*?)^\}$", re.M | re.S
)
_PTX_CONSTANT = re.compile(r"\$str[\w$]*|__unnamed_\d+|\b_Z\w+\$\d+")
# One without values is all zeros.
_PTX_DATA = re.compile(rf"^[.\w ]*\.(?:global|const) .* ({_PTX_CONSTANT.pattern})(\[\d+\].*);", re.M)
_PTX_NUMBERED = re.compile(r"(\$L__BB|__local_depot|prototype_|\$L_brx_|callseq )\d+")
_HOST_FUNCTION = re.compile(r"^\t\.type\t(\S+), [@%]function\n(.*?)^\t\.size\t\1,", re.M | re.S)
_CALL = re.compile(r"^\t(?:call|bl)\s+([\w.$]+)", re.M)
_SYMBOL = re.compile(r"_Z[\w$.]+")
_NAMED_AFTER_THE_FILE = re.compile(r"(?:_GLOBAL__N_|_INTERNAL)_\w+")
# __COUNTER__, and the compiler's own counts of what has no name.
_COUNTED = re.compile(r"(TORCH_LIBRARY\w*?_|\._anon_|\.localalias\.?|\.constprop\.|\.isra\.)\d+")
_INITIALISER = re.compile(r"_GLOBAL__sub_I|__static_initialization_and_destruction")


class CompileError(Exception):
    """With the compiler's messages."""


@dataclass(frozen=True)
class Unit:
    command: list[str]
    members: list[dict[str, Any]]

    @property
    def cuda(self) -> bool:
        return self.members[0]["source"].endswith(".cu")

    def __str__(self) -> str:
        first = os.path.normpath(f"build/{self.members[0]['source']}")
        return f"{first} and {len(self.members) - 1} more"


def merged_units() -> Iterator[Unit]:
    table = json.loads(Path("units.json").read_bytes())
    for entry in json.loads(Path("compile_commands.json").read_bytes()):
        words = [word for word in shlex.split(entry["command"]) if not word.startswith("-DTORCH_ASSERT_")]
        for part in LAUNCHER["parts_of"](table.get(words[words.index("-o") + 1], [])):
            if len(part) > 1:
                yield Unit(words, part)


def demangled(pairs: list[tuple[str, str]]) -> Functions:
    symbols = sorted({symbol for pair in pairs for text in pair for symbol in _SYMBOL.findall(text)})
    names = subprocess.check_output(["c++filt", "--no-recurse-limit"], input="\n".join(symbols), text=True)
    names = _COUNTED.sub(r"\1", _NAMED_AFTER_THE_FILE.sub("(anonymous namespace)", names))
    plain = dict(zip(symbols, names.splitlines(), strict=True))
    functions = defaultdict(set)
    for pair in pairs:
        name, body = (_SYMBOL.sub(lambda found: plain[found[0]], text) for text in pair)
        functions[name].add(body)
    return functions


def device_functions(ptx: str) -> list[tuple[str, str]]:
    """A constant that the compiler has numbered stands for its contents."""
    data = {name: hashlib.sha256(value.encode()).hexdigest()[:8] for name, value in _PTX_DATA.findall(ptx)}
    text = _PTX_CONSTANT.sub(lambda found: f"data_{data.get(found[0], found[0])}", ptx)
    text = re.sub(r"[ \t]*//.*", "", _PTX_NUMBERED.sub(r"\1", text))
    return _PTX_FUNCTION.findall(re.sub(r"\b_Z[\w$]+(_param_\d+)", r"\1", text))


def host_functions(assembly: str) -> list[tuple[str, str]]:
    """A unit has one function that initialises all its variables, so each call there counts by itself."""
    found = []
    for name, body in _HOST_FUNCTION.findall(assembly):
        calls = _CALL.findall(body)
        if _INITIALISER.search(name):
            found += [("static initialisers", call) for call in calls if not _INITIALISER.search(call)]
        else:
            found.append((name, "\n".join(calls)))
    return found


def compiled(unit: Unit) -> str:
    """Each result is kept, so that a run can be resumed."""
    text, command = LAUNCHER["unit_text"](unit.members), [*unit.command, *([] if unit.cuda else _HOST_FLAGS)]
    kept = KEPT / f"{hashlib.sha256(repr([command, text]).encode()).hexdigest()}.gz"
    if not kept.exists():
        with tempfile.NamedTemporaryFile("w", dir=".", suffix=".cu" if unit.cuda else ".cpp") as source:
            print(text, file=source, flush=True)
            output = kept.with_suffix(".part")
            for option, value in (("-c", source.name), ("-o", str(output))):
                command = LAUNCHER["with_option"](command, option, value)
            command[command.index("-c")] = "-ptx" if unit.cuda else "-S"
            variables = {**os.environ, "CCACHE_DISABLE": "1"}
            done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(done.stderr)
        output.write_bytes(gzip.compress(output.read_bytes(), 1))
        output.replace(kept)
    return gzip.decompress(kept.read_bytes()).decode(errors="replace")


def functions_of(unit: Unit) -> Functions:
    return demangled((device_functions if unit.cuda else host_functions)(compiled(unit)))


def differences(merged: Functions, apart: Iterable[Functions]) -> Iterator[str]:
    wanted: Functions = defaultdict(set)
    for functions in apart:
        for name, bodies in functions.items():
            wanted[name] |= bodies
    for name in sorted({*merged, *wanted}):
        if (ours := merged.get(name, set())) != (theirs := wanted[name]):
            sides = (
                "\n".join(sorted(own)).split("\n") for own in (theirs - ours or theirs, ours - theirs or ours)
            )
            lines = list(difflib.unified_diff(*sides, n=0, lineterm=""))[3:9]
            where = "differs" if ours and theirs else "only merged" if ours else "only apart"
            yield "\n    ".join(
                line[:300] for line in [f"{where}: {name}", *(lines if ours and theirs else [])]
            )


def compare(unit: Unit) -> tuple[int, list[str]]:
    """How many functions there are, and their differences. It is cut where the build would cut it."""
    try:
        merged = functions_of(unit)
    except CompileError as error:
        if len(unit.members) == 1:
            raise
        cut = LAUNCHER["at_fault"](unit.members, str(error))
        print(f"unit cut before {unit.members[cut]['source']}", flush=True)
        first, last = (compare(Unit(unit.command, part)) for part in (unit.members[:cut], unit.members[cut:]))
        return first[0] + last[0], first[1] + last[1]
    apart = (functions_of(Unit(unit.command, [member])) for member in unit.members)
    return len(merged), list(differences(merged, apart))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cuda", type=float, default=1, metavar="SHARE", help="of the CUDA units; default: 1"
    )
    parser.add_argument(
        "--host", type=float, default=0.1, metavar="SHARE", help="of the others; default: 0.1"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    KEPT.mkdir(exist_ok=True)
    units, differing = list(merged_units()), 0
    for kind, cuda, share in (("CUDA", True, options.cuda), ("C++", False, options.host)):
        own = [unit for unit in units if unit.cuda == cuda]
        random.Random(options.seed).shuffle(own)
        sample, functions, different = own[: math.ceil(share * len(own))], 0, 0
        with ThreadPoolExecutor(options.jobs) as pool:
            for unit, (count, found) in zip(sample, pool.map(compare, sample), strict=True):
                print(f"{unit}: {count} functions, {len(found)} differ", *found, sep="\n  ", flush=True)
                functions, different = functions + count, different + len(found)
        print(f"{len(sample)} of {len(own)} merged {kind} units: {functions} functions, {different} differ")
        differing += different
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
