"""Runs drawn cases of one of PyTorch's test files: upstream_driver.py MODULE SEED PASSES SECONDS RESULTS.

It runs on the Python under test, in the folder of the tests. Each case adds a line of JSON to RESULTS when it
starts and another when it ends, so a run that crashed shows where, and the next one goes on after it.
"""

from __future__ import annotations

import faulthandler
import importlib
import json
import random
import sys
import time
import unittest
from collections.abc import Iterator
from pathlib import Path

UNFINISHED = "it never ended"


def read_results(file: Path) -> dict[str, list[str]]:
    """Each case's status and detail."""
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    return {name: outcome for name, *outcome in map(json.loads, lines)}


def _cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from _cases(item) if isinstance(item, unittest.TestSuite) else [item]


def _run(case: unittest.TestCase) -> tuple[str, str]:
    result = unittest.TestResult()
    # A suite also sets up the case's class.
    unittest.TestSuite([case]).run(result)
    if problems := [*result.errors, *result.failures]:
        lines = problems[0][1].splitlines()
        last_frame = max((index for index, line in enumerate(lines) if line.startswith("  File ")), default=0)
        said = [line for line in lines[last_frame:] if line and not line.startswith(" ")]
        return "failed", " ".join(said).partition("To execute this test")[0].strip()[:400]
    if result.unexpectedSuccesses:
        return "failed", "it was expected to fail, and passed"
    if result.expectedFailures:
        return "skipped", "it is expected to fail"
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def main(module: str, seed: str, passes: str, seconds: str, results: str) -> None:
    # PyTorch's test code reads the command line when it is imported.
    sys.argv[:] = [f"{module}.py"]
    sys.path[0] = str(Path.cwd())
    tests = importlib.import_module(module)
    # Most files turn this on only when they are run as a script.
    if "_default_dtype_check_enabled = True" in Path(f"{module}.py").read_text(encoding="utf-8"):
        tests.TestCase._default_dtype_check_enabled = True
    cases = sorted(_cases(unittest.defaultTestLoader.loadTestsFromModule(tests)), key=unittest.TestCase.id)
    random.Random(seed).shuffle(cases)
    done = read_results(Path(results))
    owed = int(passes) - sum(status == "passed" for status, _ in done.values())
    with Path(results).open("a", encoding="utf-8", buffering=1) as sink:
        for case in (case for case in cases if case.id() not in done):
            if owed <= 0:
                break
            print(case.id(), flush=True)
            print(json.dumps([case.id(), "failed", UNFINISHED]), file=sink)
            faulthandler.dump_traceback_later(int(seconds), exit=True)
            started = time.monotonic()
            status, detail = _run(case)
            print(f"{case.id()} {status} in {time.monotonic() - started:.1f} s. {detail}", flush=True)
            print(json.dumps([case.id(), status, detail]), file=sink)
            owed -= status == "passed"


if __name__ == "__main__":
    main(*sys.argv[1:])
