"""Speed of our x86_64 PyTorch on the CPU, against conda-forge's with the same OpenBLAS."""

import json
import statistics
import subprocess
from pathlib import Path

from harness import HERE, Kiln, Target

from torchkiln.fetch.store import Store

OPTIONS = {"arch": "x86_64", "gcc": "12", "cuda": "none"}
ROUNDS = 7
_WORKLOADS = {
    "matmul": "matmul",
    "elementwise": "elementwise operations",
    "convolution": "convolution",
    "transformer": "a transformer's training step",
}
TARGETS = tuple(
    Target(f"speed of {what}, against conda-forge's PyTorch", 0.95, at_most=False)
    for what in _WORKLOADS.values()
)


def peer_of(store: Store, ours: Path) -> Path:
    installed = (json.loads(file.read_bytes()) for file in ours.glob("conda-meta/*.json"))
    records = {record["name"]: record for record in installed}
    same = ("{name} =={version} {build}".format(**records[name]) for name in ("libopenblas", "python"))
    pytorch = f"pytorch =={records['pytorch']['version']} cpu_generic_*"
    return store.install(store.tools("peer", pytorch, "libblas * *_openblas", "numpy", *same, glibc="2.28"))


def ask(prefix: Path, *arguments: str) -> str:
    """With no variables, so that none picks a kernel or a number of threads."""
    command = [prefix / "bin/python", "-I", HERE / "pytorch_workloads.py", *arguments]
    return subprocess.run(command, env={}, stdout=subprocess.PIPE, text=True, check=True).stdout


def compare(ours: Path, peer: Path) -> None:
    """They take turns, so that a change in the machine's load falls on both."""
    rounds = [[json.loads(ask(prefix)) for prefix in (ours, peer)] for _ in range(ROUNDS)]
    for name, target in zip(_WORKLOADS, TARGETS, strict=True):
        own, other = (statistics.median(turns[side][name] for turns in rounds) for side in (0, 1))
        target.report(other / own, f"{1000 * own:.3g} ms against {1000 * other:.3g} ms")
        if other / own < target.limit:
            print(f"Ours:\n{ask(ours, name)}conda-forge's:\n{ask(peer, name)}", flush=True)


def run(scratch: Path, channel: Path) -> None:
    kiln = Kiln(channel, ("pytorch",), OPTIONS)
    ours = kiln.environment(scratch / "env")
    compare(ours, peer_of(Store(kiln.request), ours))
