"""Group the files of compile_commands.json into units that are compiled as one: plan_units.py EXCEPTIONS.

Run in the build folder. Writes units.json, which compile_unit.py reads. docs/packages.md has the rules.
With KILN_UNITY_BUILD=0, each file is a unit.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import headers
from compile_unit import cut_before
from math_overloads import Overloads, View
from source_facts import Facts, read_facts

# In bytes of code. These keep a job below 4 GB. Kernels make far more code of each byte.
_LIMIT = 420_000
_KERNEL_LIMIT = 200_000
_SMALLEST_AREA = 24
# Each of their files is a few lines, which instantiate kernels that take minutes and gigabytes.
_NEVER_MERGED = ("flash_attn/kernels", "mem_eff_attention/kernels")
_WRAPPER = re.compile(r'#include "(/[^"]+)"\s*')
_NO_EFFECT = re.compile(r"-W(?![lpa],).*|-DTORCH_ASSERT_\w+")


@dataclass(frozen=True)
class Entry:
    """`source` is relative to the build folder. Entries of one `kind` have the same target and flags."""

    output: str
    source: Path
    kind: tuple[str, ...]

    @property
    def name(self) -> str:
        """Its path in the source tree."""
        return os.path.normpath(Path("build", self.source))


@dataclass
class Unit:
    area: tuple[object, ...]
    entries: list[Entry] = field(default_factory=list)
    own: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    views: list[View] = field(default_factory=list)
    weight: int = 0

    def admits(self, facts: Facts, view: View, limit: int) -> bool:
        """The file is held against each member, since the unit may be cut anywhere."""
        clash = self.own & facts.used or self.used & facts.own
        return self.weight + facts.weight <= limit and not clash and all(map(view.can_follow, self.views))

    def add(self, entry: Entry, facts: Facts, view: View) -> None:
        self.entries.append(entry)
        self.views.append(view)
        self.own |= facts.own
        self.used |= facts.used
        self.weight += facts.weight


def read_entries(commands: list[dict[str, str]]) -> list[Entry]:
    """The C++ and CUDA files, in the order in which they are linked."""
    entries = []
    for command in commands:
        file = Path(command["file"])
        if file.suffix not in (".cpp", ".cc", ".cu"):
            continue
        words = shlex.split(command["command"])
        output = words[words.index("-o") + 1]
        flags = [word for word in words if word not in (output, str(file)) and not _NO_EFFECT.fullmatch(word)]
        # A CPU kernel is compiled once for each vector unit, through a file that only includes it.
        small = file.exists() and file.stat().st_size < 1000
        if small and (wrapper := _WRAPPER.fullmatch(file.read_text(encoding="utf-8"))):
            file = Path(wrapper[1])
        target = output.partition(".dir/")[0]
        entries.append(Entry(output, Path(os.path.relpath(file)), (target, *flags)))
    return entries


def group(
    entries: list[Entry], facts: dict[Path, Facts], brought: dict[Entry, list[str]]
) -> list[list[Entry]]:
    """Each file joins the first unit that admits it, among those of its flags and its part of the tree."""
    counts = Counter((entry.kind, folder) for entry in entries for folder in entry.source.parents)
    overloads = Overloads(set().union(*brought.values()))
    units: list[Unit] = []
    last_registering: dict[str, int] = defaultdict(int)
    for entry in entries:
        known, target = facts[entry.source], entry.kind[0]
        view = overloads.view([*brought[entry], str(entry.source)])
        large = (folder for folder in entry.source.parents if counts[entry.kind, folder] >= _SMALLEST_AREA)
        alone = known.alone or any(map(entry.source.parent.match, _NEVER_MERGED))
        area = (entry.output,) if alone else (entry.kind, next(large, None))
        kernel = entry.source.suffix == ".cu" or any("CPU_CAPABILITY=" in flag for flag in entry.kind)
        limit = _KERNEL_LIMIT if kernel else _LIMIT
        # A unit is linked in the place of its first file, so this keeps registrations in their order.
        candidates = range(last_registering[target] if known.registers else 0, len(units))
        fitting = (i for i in candidates if units[i].area == area and units[i].admits(known, view, limit))
        index = next(fitting, len(units))
        if index == len(units):
            units.append(Unit(area))
        units[index].add(entry, known, view)
        if known.registers:
            last_registering[target] = index
    return [unit.entries for unit in units]


def cuts(
    units: list[list[Entry]], facts: dict[Path, Facts], brought: dict[Entry, list[str]], listed: set[str]
) -> set[Entry]:
    """Before the listed files, and before one that would see a new overload of a function of its own.

    A header of an earlier file may declare one, and a call would then take it without any error.
    """
    merged = [members for members in units if len(members) > 1]
    declaring = headers.declaring(
        {file for members in merged for entry in members for file in brought[entry]}
    )
    found = set()
    for members in merged:
        seen: set[str] = set()
        for entry in members:
            foreign, names = seen.difference(brought[entry]), facts[entry.source].own_functions
            if entry.name in listed or any(foreign & declaring[name] for name in names):
                found.add(entry)
                seen.clear()
            seen.update(brought[entry])
    return found


def jobs_of(members: list[Entry], starts: set[Entry], facts: dict[Path, Facts]) -> list[list[Entry]]:
    """What follows a cut is a job for another core, unless it registers and so must keep its place."""
    first, *others = cut_before(members, starts.__contains__)
    jobs = [first]
    for part in others:
        if any(facts[entry.source].registers for entry in part):
            first += part
        else:
            jobs.append(part)
    return jobs


def main(exceptions: str) -> None:
    lines = Path(exceptions).read_text(encoding="utf-8").splitlines()
    breaks = {line.partition("#")[0].strip() for line in lines}
    entries = read_entries(json.loads(Path("compile_commands.json").read_bytes()))
    if generated := {entry.source for entry in entries if not entry.source.exists()}:
        # Ninja knows a file outside the build folder by its full path.
        names = [str(file.resolve()) if file.parts[0] == ".." else str(file) for file in sorted(generated)]
        subprocess.run(["ninja", f"-j{os.environ['MAX_JOBS']}", *names], check=True)
    facts = read_facts(entry.source for entry in entries)
    table: dict[str, list[dict[str, object]]] = {}
    groups, starts = [[entry] for entry in entries], set()
    if os.environ.get("KILN_UNITY_BUILD") != "0":
        brought = {
            entry: headers.included(entry.source, headers.search_path(entry.kind)) for entry in entries
        }
        groups = group(entries, facts, brought)
        starts = cuts(groups, facts, brought, breaks)
    for members in (job for unit in groups for job in jobs_of(unit, starts, facts)):
        table |= {entry.output: [] for entry in members}
        table[members[0].output] = [
            {
                "source": str(entry.source),
                "macros": facts[entry.source].macros,
                "breaks": entry in starts,
            }
            for entry in members
        ]
    Path("units.json").write_text(json.dumps(table), encoding="utf-8")
    units, cuda = sum(map(bool, table.values())), sum(entry.source.suffix == ".cu" for entry in entries)
    print(f"{len(entries)} C++ and CUDA files in {units} units; {cuda} of the files are CUDA")


if __name__ == "__main__":
    main(*sys.argv[1:])
