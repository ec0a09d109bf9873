"""Whether merging PyTorch's files changes any function, in a cell with CUDA."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness import HERE, Kiln, Target
from pytorch_build import build_folder, in_build_folder, plan_units

from torchkiln.inspect import host

OPTIONS = {"arch": "x86_64", "gcc": "13", "cuda": "12.4", "gpu_arch": "7.0"}
SAME = Target("functions of PyTorch that merging changes", 0)
TARGETS = (SAME,)


def generate_sources(build: Path) -> None:
    text = (build / "build.ninja").read_text(encoding="utf-8")
    targets = re.findall(r"^build (cmake_object_order_depends_target_\w+):", text, re.MULTILINE)
    command = ["ninja", "--quiet", *targets]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **in_build_folder(build))


def run(scratch: Path, channel: Path) -> None:
    kiln = Kiln(channel, ("pytorch",), OPTIONS)
    kiln("build", "--configure-only")
    work = max(
        kiln.request.cache_dir.glob("work/pytorch-x86_64-*-gcc13-cuda12.4-sm70-*"), key=os.path.getmtime
    )
    generate_sources(build := build_folder(work))
    plan_units(work)
    jobs, options = str(host.default_jobs()), in_build_folder(build)
    report = build / "compared.txt"
    with report.open("w", encoding="utf-8") as stream:
        subprocess.run([sys.executable, HERE / "compare_units.py", "--jobs", jobs], stdout=stream, **options)
    totals = [line for line in report.read_text(encoding="utf-8").splitlines() if line[:1].isdigit()]
    if len(totals) != 2:
        raise SystemExit(f"error: the comparison did not finish; see {report}")
    SAME.report(sum(int(line.split()[-2]) for line in totals), f"{'; '.join(totals)}. See {report}")
