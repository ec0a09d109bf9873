"""CPU time of our PyTorch build against upstream's, which is estimated from a seeded sample of its files.

python bench/pytorch_build.py BUILD LOG... [--record FILE] [--files 100]

BUILD is the CMake folder that `torchkiln build pytorch --configure-only` leaves. Its compile_commands.json is
upstream's: one command for each file. The LOGs are those of the runs that made the package, oldest first.
A file that we compile alone costs both builds the same, so the sample is drawn from the others.
"""

import argparse
import itertools
import json
import math
import os
import random
import re
import shlex
import statistics
import subprocess
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from harness import Target

COLD = Target("PyTorch, cold, against upstream's build", 0.55)
MEMORY = Target("peak memory of a PyTorch compile job", 4, unit=" GB")
PATCHED = Target("a patch to one .cpp file of PyTorch, against the cold run", 10, unit="%")
# The name of a unit that was cut also holds those that it was cut from.
_UNIT = re.compile(
    r"(?:compiled|failed) (\S+?)\.unit-(?:\S+\.unit-)?(\S+): (\d+) files, (\S+) CPU \w+, (\d+) MiB"
)


@dataclass(frozen=True)
class Unit:
    """Units of the same object file and name are equal."""

    output: str
    name: str
    files: int = field(compare=False)
    seconds: float = field(compare=False)
    mib: int = field(compare=False)


def stratum(entry: dict[str, str]) -> str:
    """Files of a kind cost about the same, which narrows the error."""
    target = entry["output"].partition(".dir/")[0].rpartition("/")[2]
    if not target.startswith("torch_"):
        return "libraries"
    if entry["file"].endswith(".cu"):
        return "CUDA"
    if "-DCPU_CAPABILITY=" in entry["command"]:
        return "CPU kernels"
    if entry["file"].startswith(entry["directory"]) or "/generated/" in entry["file"]:
        return "generated"
    return "Python bindings" if target == "torch_python" else "other"


def cpu_seconds(entry: dict[str, str]) -> float:
    words = shlex.split(entry["command"])
    words[words.index("-o") + 1] = "sample.o"
    variables = {**os.environ, "CCACHE_DISABLE": "1"}
    child = subprocess.Popen(words, cwd=entry["directory"], env=variables, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{entry['file']} does not compile")
    return usage.ru_utime + usage.ru_stime


def generate_sources(build: Path) -> None:
    ninja = re.findall(r"CMAKE_MAKE_PROGRAM:\w+=(.*)", (build / "CMakeCache.txt").read_text())[0]
    targets = re.findall(
        r"^build (cmake_object_order_depends_target_\w+):", (build / "build.ninja").read_text(), re.M
    )
    subprocess.run([ninja, "--quiet", *targets], cwd=build, check=True, stdout=subprocess.DEVNULL)


def baseline(build: Path, files: int, seed: int, alone: dict[str, float]) -> tuple[float, float]:
    """The estimate and its standard error. Timings are kept in the folder, so that a run can be resumed."""
    strata = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        if entry["file"].endswith((".cpp", ".cc", ".cu")) and entry["output"] not in alone:
            strata[stratum(entry)].append(entry)
    kept = build / "sample.json"
    timings = json.loads(kept.read_bytes()) if kept.exists() else {}
    count, total, variance = sum(map(len, strata.values())), sum(alone.values()), 0.0
    for name, entries in sorted(strata.items()):
        entries.sort(key=lambda entry: entry["output"])
        random.Random(seed).shuffle(entries)
        sample = entries[: max(5, math.ceil(files * len(entries) / count))]
        for entry in sample:
            if entry["output"] not in timings:
                timings[entry["output"]] = cpu_seconds(entry)
                kept.write_text(json.dumps(timings))
        seconds = [timings[entry["output"]] for entry in sample]
        total += len(entries) * statistics.mean(seconds)
        variance += len(entries) * (len(entries) - len(sample)) * statistics.variance(seconds) / len(sample)
        print(f"{name:16}{len(sample):4} of {len(entries):4} files, {statistics.mean(seconds):5.1f} s each")
    return total, math.sqrt(variance)


def ours(logs: list[Path]) -> list[Unit]:
    """The last run's units, each from the run that did not find it in the cache."""
    found = (_UNIT.findall(log.read_text(errors="replace")) for log in logs)
    runs = [[Unit(*row[:2], int(row[2]), float(row[3]), int(row[4])) for row in rows] for rows in found]
    dearest = {unit: unit for unit in sorted(itertools.chain(*runs), key=lambda unit: unit.seconds)}
    return [dearest[unit] for unit in dict.fromkeys(runs[-1])]


def compiled_alone(units: list[Unit]) -> dict[str, float]:
    """Seconds by object file."""
    parts = Counter(unit.output for unit in units)
    return {unit.output: unit.seconds for unit in units if unit.files == 1 and parts[unit.output] == 1}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("build", type=Path)
    parser.add_argument("logs", type=Path, nargs="+")
    parser.add_argument("--record", type=Path, help="the build record, for the steps that both builds share")
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generate_sources(arguments.build)
    units = ours(arguments.logs)
    upstream, error = baseline(arguments.build, arguments.files, arguments.seed, compiled_alone(units))
    merged = sum(unit.seconds for unit in units)
    record = json.loads(arguments.record.read_bytes()) if arguments.record else None
    shared = record["seconds"]["build_cpu"] - record["figures"]["compile_cpu_seconds"] if record else 0
    ratio = (merged + shared) / (upstream + shared)
    COLD.report(
        ratio,
        f"± {ratio * error / (upstream + shared):.2f} (one standard error); compiling takes {merged:.0f} s "
        f"against {upstream:.0f} ± {error:.0f} s, and the steps that both share {shared} s",
    )
    largest = max(units, key=lambda unit: unit.mib)
    MEMORY.report(largest.mib * 2**20 / 1e9, largest.output)


if __name__ == "__main__":
    main()
