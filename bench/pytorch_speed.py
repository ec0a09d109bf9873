"""Speed of our x86_64 PyTorch on the CPU, against PyPI's, which has MKL."""

import json
import math
import signal
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
TARGETS = tuple(
    Target(f"speed of {what}, against PyPI's PyTorch", 0.95, at_most=False) for what in _WORKLOADS.values()
)


@contextmanager
def worker(prefix: Path) -> Iterator[Ask]:
    """It gets no variables, so that none picks a kernel or a number of threads."""
    command = [prefix / "bin/python", "-I", HERE / "pytorch_workloads.py"]
    with subprocess.Popen(command, env={}, stdin=PIPE, stdout=PIPE, text=True) as child:

        def ask(action: str, name: str) -> Any:
            """It is stopped between its turns: idle OpenMP threads spin, and would slow the other side."""
            assert child.stdin and child.stdout
            child.send_signal(signal.SIGCONT)
            print(action, name, file=child.stdin, flush=True)
            answer = child.stdout.readline()
            child.send_signal(signal.SIGSTOP)
            if not answer:
                raise SystemExit(f"error: {name} failed in {prefix}")
            return json.loads(answer)

        try:
            yield ask
        finally:
            child.kill()


def one_round(ours: Path, peer: Path) -> dict[str, float]:
    """The logarithm of our relative speed in two new processes, whose heaps are laid out by chance.

    Turns are short, so that a change in the machine's load falls on both.
    """
    with worker(ours) as own, worker(peer) as other:

        def turn(name: str, number: int) -> float:
            order = (own, other) if number % 2 else (other, own)
            seconds = {ask: ask("time", name) for ask in order}
            return math.log(seconds[other] / seconds[own])

        return {name: statistics.median(turn(name, n) for n in range(TURNS)) for name in _WORKLOADS}


def compare(ours: Path, peer: Path) -> None:
    rounds = [one_round(ours, peer) for _ in range(ROUNDS)]
    for name, target in zip(_WORKLOADS, TARGETS, strict=True):
        logs = [each[name] for each in rounds]
        speed = math.exp(statistics.fmean(logs))
        error = speed * statistics.stdev(logs) / math.sqrt(ROUNDS)
        target.report(speed, f"± {error:.3f}, over {ROUNDS} rounds")
        if speed < target.limit:
            for whose, prefix in (("Ours", ours), ("PyPI's", peer)):
                with worker(prefix) as ask:
                    print(f"{whose}:\n{ask('profile', name)}", flush=True)


def run(scratch: Path, channel: Path) -> None:
    ours = Kiln(channel, ("pytorch",), OPTIONS).environment(scratch / "ours")
    compare(ours, Kiln(scratch / "wheels", ("probe",), PEER).environment(scratch / "peer"))
