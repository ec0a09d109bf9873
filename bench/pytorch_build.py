"""CPU time of building PyTorch for POWER: cold, against upstream's way, and with one file patched."""

import json
import os
import re
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytorch_baseline
from harness import Cost, Kiln, Target, cost_of, profile
from many_cores import Graph

from torchkiln.channel.channel import Channel
from torchkiln.channel.selection import select
from torchkiln.inspect import host
from torchkiln.model.record import BuildRecord
from torchkiln.plan.memory import job_memory
from torchkiln.plan.select import choose
from torchkiln.solve.inputs import Store

CORES = 64
_UNIT = re.compile(r"(compiled|failed|reused) (\S+)\.unit-(\S+): (\d+) files, (\S+) CPU \w+, (\d+) MiB")
# The number makes it new to the compiler cache.
_PATCH = """\
--- a/aten/src/ATen/native/TensorTransformations.cpp
+++ b/aten/src/ATen/native/TensorTransformations.cpp
@@ -166,3 +166,4 @@
\x20
+  TORCH_WARN_ONCE("patched %s");
   return self.flip({0});
 }
"""


@dataclass(frozen=True)
class Unit:
    """Units of the same object file and name are equal."""

    reused: bool = field(compare=False)
    output: str
    name: str
    files: int = field(compare=False)
    seconds: float = field(compare=False)
    mib: int = field(compare=False)


def units_in(log: Path) -> list[Unit]:
    rows = _UNIT.findall(log.read_text(errors="replace"))
    return [Unit(row[0] == "reused", *row[1:3], int(row[3]), float(row[4]), int(row[5])) for row in rows]


def dearest_compiles(logs: Iterable[Path]) -> dict[Unit, Unit]:
    compiled = (unit for log in logs for unit in units_in(log) if not unit.reused)
    return {unit: unit for unit in sorted(compiled, key=lambda unit: unit.seconds)}


def cold_units(logs: list[Path], related: Iterable[Path], seconds: float) -> list[Unit]:
    """The units of the run whose compiles took `seconds`, each at the most that it cost in any run.

    `related` are the logs of cells that may have left a unit in the compiler cache. So may another target.
    """
    runs = filter(None, map(units_in, reversed(logs)))
    # The log rounds each unit to a tenth of a second.
    fits = (run for run in runs if abs(sum(unit.seconds for unit in run) - seconds) <= 0.5 + len(run) / 20)
    whole = next(fits, None)
    dearest = dearest_compiles(related) | dearest_compiles(logs)
    by_name = {unit.name: unit for unit in dearest.values()}
    if whole is None or not all(unit.name in by_name for unit in whole):
        raise SystemExit(
            "error: the cache's logs do not show each unit being compiled. "
            "Run again with a new --channel-dir, and with CCACHE_NAMESPACE set to a new word."
        )
    return [
        dearest.get(unit) or replace(by_name[unit.name], output=unit.output) for unit in dict.fromkeys(whole)
    ]


def compiled_alone(units: list[Unit]) -> dict[str, float]:
    """Seconds by object file."""
    parts = Counter(unit.output for unit in units)
    return {unit.output: unit.seconds for unit in units if unit.files == 1 and parts[unit.output] == 1}


def seconds_by_object(units: list[Unit]) -> dict[str, float]:
    """The parts of a unit that was cut are compiled one after the other."""
    seconds: dict[str, float] = defaultdict(float)
    for unit in units:
        seconds[unit.output] += unit.seconds
    return seconds


def unit_profile(build: Path, units: list[Unit]) -> str:
    entries = json.loads((build / "compile_commands.json").read_bytes())
    kinds = {entry["output"]: pytorch_baseline.stratum(entry) for entry in entries}
    alone, seconds = compiled_alone(units), defaultdict[str, float](float)
    for unit in units:
        seconds[f"{kinds[unit.output]} {'alone' if unit.output in alone else 'merged'}"] += unit.seconds
    return profile(dict(sorted(seconds.items(), key=lambda row: -row[1])))


def build_folder(work: Path) -> Path:
    [build] = work.glob("out/bld/*/work/build")
    return build


def in_build_folder(build: Path) -> dict[str, Any]:
    """The options of a command that needs the recipe's programs."""
    path = f"{build.parents[1] / 'build_env/bin'}:{os.environ['PATH']}"
    return {"cwd": build, "env": {**os.environ, "PATH": path, "MAX_JOBS": str(host.default_jobs())}}


def plan_units(work: Path) -> Cost:
    command = [sys.executable, work / "recipe/plan_units.py", work / "recipe/unit-breaks.txt"]
    return cost_of(command, **in_build_folder(build_folder(work)))


class Benchmark:
    """Of one cell. It takes hours. After an interruption, the build and the sample go on where they were."""

    def __init__(self, what: str, target: float, **options: str) -> None:
        self.options = {"arch": "ppc64le", "gcc": "13", **options}
        self.cold = Target(f"{what}, cold, against upstream's build", target)
        self.wait = Target(f"the wait for {what} on {CORES} cores, simulated, against upstream's", 0.6)
        self.memory = Target(f"peak memory of a compile job of {what}, against its budget", 1)
        self.patched = Target(f"a patch to one .cpp file of {what}, against the cold run", 10, unit="%")
        self.TARGETS = (self.cold, self.wait, self.memory, self.patched)

    def report_wait(self, work: Path, units: list[Unit], upstream: dict[str, float], shared: float) -> None:
        """What `shared` has beside ninja's steps runs on one core. Upstream plans no units."""
        graph, ours = Graph(build_folder(work), "install"), seconds_by_object(units)
        serial = shared - sum(seconds for step, seconds in graph.logged.items() if step not in ours)
        planning = plan_units(work).seconds
        if serial < planning:
            # ninja logs wall time, which other work stretches, and `shared` is CPU time.
            self.wait.skip("ninja's steps were timed on a busy machine; run it again on an idle one")
            return
        own, other = graph.run(ours, CORES), graph.run(upstream, CORES)
        waits = serial + own.seconds, serial - planning + other.seconds
        longest = {Path(step).name: seconds for step, seconds in own.chain if seconds >= 5}
        self.wait.report(
            waits[0] / waits[1],
            f"{waits[0]:.0f} s against {waits[1]:.0f} s; {profile({'outside ninja': serial, **longest})}",
        )

    def report_cold(self, kiln: Kiln, record: BuildRecord) -> float:
        """The result is the CPU seconds of a cold build."""
        cache, name = kiln.request.cache_dir, f"pytorch-{record.cell.id}"
        related = cache.glob(f"logs/*-{re.split('-cpu|-cuda', name)[0]}-*.log")
        compiling = record.figures["compile_cpu_seconds"]
        units = cold_units(sorted(cache.glob(f"logs/*-{name}.log")), related, compiling)
        build = build_folder(work := kiln.run_recipe(lambda _: None))
        upstream = pytorch_baseline.estimate(build, compiled_alone(units), cache / "samples" / name)

        merged = sum(unit.seconds for unit in units)
        shared = record.seconds["build_cpu"] - compiling
        ratio = (merged + shared) / (upstream.seconds + shared)
        self.cold.report(
            ratio,
            f"± {ratio * upstream.error / (upstream.seconds + shared):.2f} (one standard error); compiling "
            f"takes {merged:.0f} s against {upstream.seconds:.0f} ± {upstream.error:.0f} s, and the shared "
            f"steps {shared:.0f} s; {unit_profile(build, units)}",
        )
        self.report_wait(work, units, upstream.files, shared)
        shutil.rmtree(work)

        largest = max(units, key=lambda unit: unit.mib)
        budget = job_memory(choose(kiln.request, Store(kiln.request)), kiln.packages) >> 20
        self.memory.report(largest.mib / budget, f"{largest.mib} of {budget} MiB, for {largest.output}")
        return merged + shared

    def run(self, scratch: Path, channel: Path) -> None:
        kiln = Kiln(channel, ("pytorch",), self.options)
        kiln("build")
        [[record]] = select(kiln.request, Channel(channel), staged=False).values()
        cold = self.report_cold(kiln, record)

        (patch := scratch / "bench.patch").write_text(_PATCH % scratch.name, encoding="utf-8")
        second = replace(kiln, channel=shutil.copytree(channel, scratch / "channel"))
        patched, stages = second("build", f"--patch=pytorch={patch}")
        cold += patched.seconds - stages["engine"]
        self.patched.report(100 * patched.seconds / cold, f"of {cold:.0f} s; {profile(stages)}")


WITHOUT_CUDA = Benchmark("PyTorch without CUDA", 0.42, cuda="none")
WITH_CUDA = Benchmark("PyTorch with CUDA", 0.38, cuda="12.4", gpu_arch="7.0")
