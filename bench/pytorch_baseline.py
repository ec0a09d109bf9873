"""Estimates the CPU time of upstream's PyTorch build from a seeded sample of its files.

A configured folder's compile_commands.json is upstream's build: one command for each file.
"""

import json
import math
import os
import random
import shlex
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from harness import cost_of

from torchkiln.inspect import host

FILES = 100
SEED = 0
Entry = dict[str, str]


@dataclass(frozen=True)
class Estimate:
    """`error` is one standard error. In `files`, one that was not timed has the time of one of its kind."""

    seconds: float
    error: float
    files: dict[str, float]


def stratum(entry: Entry) -> str:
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


def seconds_of(entry: Entry, kept: Path) -> float:
    """Each timing is a file in `kept`, so that a run can be resumed."""
    file = kept / f"{entry['output']}.seconds"
    if not file.exists():
        words = shlex.split(entry["command"])
        with tempfile.TemporaryDirectory() as scratch:
            words[words.index("-o") + 1] = f"{scratch}/sample.o"
            cost = cost_of(words, cwd=entry["directory"], env={**os.environ, "CCACHE_DISABLE": "1"})
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(cost.seconds), encoding="utf-8")
    return float(file.read_bytes())


def estimate(build: Path, alone: dict[str, float], kept: Path) -> Estimate:
    """`alone` has the files that cost both builds the same."""
    strata, files = defaultdict(list), dict(alone)
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        if entry["file"].endswith((".cpp", ".cc", ".cu")) and entry["output"] not in alone:
            strata[stratum(entry)].append(entry)
    count, total, variance = sum(map(len, strata.values())), sum(alone.values()), 0.0
    print(f"{'':8}{'compiled alone':16}{len(alone):4} of {len(alone):4} files, {total:6.0f} s")
    for name, entries in sorted(strata.items()):
        entries.sort(key=lambda entry: entry["output"])
        random.Random(SEED).shuffle(entries)
        sample = entries[: max(5, math.ceil(FILES * len(entries) / count))]
        with ThreadPoolExecutor(host.default_jobs()) as pool:
            seconds = list(pool.map(lambda entry: seconds_of(entry, kept), sample))
        files.update(zip((entry["output"] for entry in entries), cycle(seconds)))
        total += (own := len(entries) * statistics.mean(seconds))
        variance += len(entries) * (len(entries) - len(sample)) * statistics.variance(seconds) / len(sample)
        print(f"{'':8}{name:16}{len(sample):4} of {len(entries):4} files, {own:6.0f} s", flush=True)
    return Estimate(total, math.sqrt(variance), files)
