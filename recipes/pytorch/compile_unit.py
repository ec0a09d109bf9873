"""A compiler launcher that follows units.json: compile_unit.py COMPILER ARGUMENT...

The first file of a unit gets the code of all its files, and the others get empty objects. A unit that does
not compile is cut in two before the file at fault, so that merging never makes a build fail.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict, TypeVar

File = TypeVar("File")

# No warnings are looked for, and GCC collects no garbage below twice this many KiB. The object is the same.
_SAME_CODE_SOONER = ["-Wfatal-errors", "-w", "--param=ggc-min-heapsize=1048576"]


class Member(TypedDict):
    source: str
    macros: list[str]
    breaks: bool


def unit_text(members: list[Member]) -> str:
    """No macro that a file defines outlasts it."""
    lines = []
    for member in members:
        lines += [f'#pragma push_macro("{name}")' for name in member["macros"]]
        lines.append(f'#include "{member["source"]}"')
        lines += [f'#undef {name}\n#pragma pop_macro("{name}")' for name in member["macros"]]
    return "\n".join([*lines, ""])


def cut_before(files: list[File], is_start: Callable[[File], bool]) -> list[list[File]]:
    starts = [index for index, file in enumerate(files) if is_start(file) or index == 0]
    return [files[start:end] for start, end in zip(starts, [*starts[1:], None])]


def parts_of(members: list[Member]) -> list[list[Member]]:
    """What is left between the planned cuts."""
    return cut_before(members, lambda member: member["breaks"])


def at_fault(members: list[Member], messages: str) -> int:
    """Where to cut: at the last file that the messages name up to the first error, or else in the middle.

    For an error inside a macro they name the file that brought the macro in, which is often the first.
    """
    error = re.search(r"\berror\b(?!=).*", messages)
    lines = messages[: error.end()].splitlines() if error else []
    warnings = [index for index, line in enumerate(lines) if re.search(r"\b(warning|note)\b", line)]
    context = "\n".join(lines[max(warnings, default=-1) + 1 :])
    named = [index for index, member in enumerate(members) if member["source"] in context]
    return max(named, default=0) or len(members) // 2


def with_option(command: list[str], option: str, value: str) -> list[str]:
    place = command.index(option) + 1
    return [*command[:place], value, *command[place + 1 :]]


def was_cached(events: Path) -> bool:
    """By the compiler cache's log of one call, which is also added to its log of the whole build."""
    text = events.read_text(encoding="utf-8")
    with Path(os.environ.get("CCACHE_STATSLOG", os.devnull)).open("a", encoding="utf-8") as whole:
        whole.write(text)
    return "_cache_hit\n" in text


def compile_members(command: list[str], members: list[Member]) -> list[str]:
    """The objects, in order. Each has its list of headers beside it."""
    text = unit_text(members)
    suffix = ".cu" if members[0]["source"].endswith(".cu") else ".cpp"
    # Named after what it holds, which keeps it in the compiler cache when other units change.
    source = f"unit-{Path(members[0]['source']).stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}{suffix}"
    output = f"{command[command.index('-o') + 1]}.{source}.o"
    Path(f"{output}.text").write_text(text, encoding="utf-8")
    Path(f"{output}.text").replace(source)
    own = command
    for option, value in (("-c", source), ("-o", output), ("-MF", f"{output}.d")):
        own = with_option(own, option, value)
    events = Path(f"{output}.events")
    events.write_bytes(b"")
    variables = {**os.environ, "CCACHE_STATSLOG": str(events.absolute())}
    with Path(f"{output}.log").open("w+", encoding="utf-8", errors="replace") as log:
        # A Popen that is dropped collects its child, if the cache has served that one by then.
        with subprocess.Popen(own, stderr=log, env=variables) as child:
            _, status, usage = os.wait4(child.pid, 0)
        log.seek(0)
        messages = log.read()
    with Path("unit-costs.txt").open("a", encoding="utf-8") as costs:
        print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=costs)
    cost = f"{usage.ru_utime + usage.ru_stime:.1f} CPU seconds, {usage.ru_maxrss // 1024} MiB"
    done = "reused" if was_cached(events) else "compiled"
    print(f"{'failed' if status else done} {output}: {len(members)} files, {cost}")
    if status == 0:
        return [output]
    if len(members) == 1:
        sys.exit(messages)
    cut = at_fault(members, messages)
    reason = re.search(r"\berror\b(?!=).*|$", messages)
    print(f"unit cut before {os.path.normpath('build/' + members[cut]['source'])}: {reason and reason[0]}")
    return [*compile_members(command, members[:cut]), *compile_members(command, members[cut:])]


def main(command: list[str]) -> None:
    output, compiler = command[command.index("-o") + 1], os.environ["CC"]
    members: list[Member] | None = json.loads(Path("units.json").read_bytes()).get(output)
    if members is None:
        os.execv(command[0], command)
    headers = Path(command[command.index("-MF") + 1])
    if not members:
        headers.write_text(f"{output}:\n", encoding="utf-8")
        os.execv(compiler, [compiler, "-c", "-x", "assembler", "-Wa,--noexecstack", os.devnull, "-o", output])

    command = [word for word in command if not word.startswith("-DTORCH_ASSERT_")]
    if "cu" not in command:
        command = [word for word in command if word not in ("-Wall", "-Wextra")] + _SAME_CODE_SOONER
    objects = [file for part in parts_of(members) for file in compile_members(command, part)]
    headers.write_bytes(b"".join(Path(f"{file}.d").read_bytes() for file in objects))
    if len(objects) == 1:
        Path(objects[0]).replace(output)
    else:
        subprocess.run([compiler, "-r", "-nostdlib", *objects, "-o", output], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
