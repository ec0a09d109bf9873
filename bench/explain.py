"""Time and peak memory of `torchkiln explain` on logs of 100 MB and 1 GB.

python bench/explain.py [--megabytes 100] [SHAPE...]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# It stands last in each log, so a run that gives it has read all the rest.
FAILURE = b" a.h:1:10: fatal error: Python.h: No such file or directory\n"
_MEGABYTE = 1_000_000


def _build_line(draw: random.Random) -> str:
    name = "".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=10))
    number = draw.randrange(9999)
    return draw.choice(
        [
            f"[{number}/9999] c++ -MMD -I/env/include -O3 -fPIC -c /src/ops/{name}.cpp -o {name}.o\n",
            f"/src/ops/{name}.cpp:{number}:7: \x1b[35mwarning:\x1b[m unused 'n' [-Wunused-variable]\n",
            f"[rank{number % 8}]: [INFO] [logging.py:96:log_dist] step={number}, loss={draw.random():.6f}\n",
        ]
    )


SHAPES: dict[str, Callable[[random.Random], str]] = {
    "build": _build_line,
    "one-line": lambda draw: _build_line(draw).replace("\n", " "),
    "all-match": lambda draw: f"[rank{draw.randrange(8)}]: /usr/bin/ld: cannot find -lcurand: No such file\n",
}


def write_log(file: Path, shape: str, megabytes: int) -> None:
    draw = random.Random(0)
    lines = bytearray()
    while len(lines) < 5 * _MEGABYTE:
        lines += SHAPES[shape](draw).encode()
    with file.open("wb") as log:
        while (missing := megabytes * _MEGABYTE - log.tell()) > 0:
            log.write(lines[:missing])
        log.write(FAILURE)


def measure(file: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU and peak resident megabytes of the whole command."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "torchkiln", "explain", "--json", str(file)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        printed = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
    if status or "python-headers-missing" not in [row["kind"] for row in json.loads(printed)["findings"]]:
        raise SystemExit(f"explain missed the failure at the end of the log: {printed.decode()}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / _MEGABYTE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"{', '.join(SHAPES)}. Default: all.")
    parser.add_argument(
        "--megabytes", type=int, default=100, help="The smaller size. The larger is ten times it."
    )
    options = parser.parse_args()
    if unknown := set(options.shapes) - SHAPES.keys():
        parser.error(f"unknown shape: {', '.join(sorted(unknown))}")
    print("| log | MB | clock s | CPU s | CPU ratio | peak MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "bench.log")
        for shape in options.shapes or SHAPES:
            first = None
            for megabytes in (options.megabytes, 10 * options.megabytes):
                write_log(file, shape, megabytes)
                clock, cpu, peak = measure(file)
                first = first or cpu
                row = f"| {shape} | {megabytes} | {clock:.1f} | {cpu:.1f} | {cpu / first:.1f} | {peak:.0f} |"
                print(row, flush=True)


if __name__ == "__main__":
    main()
