"""Speed of our x86_64 PyTorch on the CPU, against PyPI's, which has MKL."""

import json
import math
import signal
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import Any

from harness import HERE, Kiln, Target

OPTIONS = {"arch": "x86_64", "gcc": "12", "cuda": "none"}
PEER = {"arch": "x86_64", "torch_version": "2.6.0", "format": "wheel"}
ROUNDS, TURNS = 20, 6
Ask = Callable[[str, str], Any]
_WORKLOADS = {
    "matmul": "matmul",
    "elementwise": "elementwise operations",
    "convolution": "convolution",
    "transformer": "a transformer's training step",
}
AS_IT_IS, AS_ON_INTEL = (
    tuple(Target(f"speed of {what}, against {peer}", 0.95, at_most=False) for what in _WORKLOADS.values())
    for peer in ("PyPI's PyTorch", "PyPI's with MKL's code for Intel")
)
TARGETS = (*AS_IT_IS, *AS_ON_INTEL)
# MKL asks these who made the CPU. On AMD's it takes slower code, which would flatter our build.
_MADE_BY_INTEL = """\
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_intel_cpu_true(void) { return 1; }
"""


@dataclass(frozen=True)
class Side:
    """An environment to time. It inherits no variable, so that none picks a kernel or a number of threads."""

    prefix: Path
    variables: dict[str, str] = field(default_factory=dict)


@contextmanager
def worker(side: Side) -> Iterator[Ask]:
    quiet = "-Wignore:Failed to initialize NumPy"
    command = [side.prefix / "bin/python", "-I", quiet, HERE / "pytorch_workloads.py"]
    with subprocess.Popen(command, env=side.variables, stdin=PIPE, stdout=PIPE, text=True) as child:

        def ask(action: str, name: str) -> Any:
            """It is stopped between its turns: idle OpenMP threads spin, and would slow the other side."""
            assert child.stdin and child.stdout
            child.send_signal(signal.SIGCONT)
            print(action, name, file=child.stdin, flush=True)
            answer = child.stdout.readline()
            child.send_signal(signal.SIGSTOP)
            if not answer:
                raise SystemExit(f"error: {name} failed in {side.prefix}")
            return json.loads(answer)

        try:
            yield ask
        finally:
            child.kill()


def one_round(ours: Side, peer: Side) -> dict[str, float]:
    """The logarithm of our relative speed in two new processes, whose heaps are laid out by chance.

    Turns are short, so that a change in the machine's load falls on both.
    """
    with worker(ours) as own, worker(peer) as other:

        def turn(name: str, number: int) -> float:
            order = (own, other) if number % 2 else (other, own)
            seconds = {ask: ask("time", name) for ask in order}
            return math.log(seconds[other] / seconds[own])

        return {name: statistics.median(turn(name, n) for n in range(TURNS)) for name in _WORKLOADS}


def compare(ours: Side, peer: Side, targets: tuple[Target, ...]) -> None:
    rounds = [one_round(ours, peer) for _ in range(ROUNDS)]
    for name, target in zip(_WORKLOADS, targets, strict=True):
        logs = [each[name] for each in rounds]
        speed = math.exp(statistics.fmean(logs))
        error = speed * statistics.stdev(logs) / math.sqrt(ROUNDS)
        target.report(speed, f"± {error:.3f}, over {ROUNDS} rounds")
        if speed < target.limit:
            for whose, side in (("Ours", ours), ("PyPI's", peer)):
                with worker(side) as ask:
                    print(f"{whose}:\n{ask('profile', name)}", flush=True)


def run(scratch: Path, channel: Path) -> None:
    answers = scratch / "made_by_intel.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", answers], input=_MADE_BY_INTEL, text=True, check=True)
    ours = Side(Kiln(channel, ("pytorch",), OPTIONS).environment(scratch / "ours"))
    peer = Kiln(scratch / "wheels", ("probe",), PEER).environment(scratch / "peer")
    compare(ours, Side(peer), AS_IT_IS)
    compare(ours, Side(peer, {"LD_PRELOAD": str(answers)}), AS_ON_INTEL)
