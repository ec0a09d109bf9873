"""This machine. It decides how to build and what can be tested here, never what is built."""

import math
import os
import platform
import re
from pathlib import Path

import psutil
from packaging.version import Version

from torchkiln import rules
from torchkiln.errors import RefusedError

JOB_MEMORY = 3 << 30
_CGROUP = Path("/sys/fs/cgroup")


def arch() -> rules.Arch:
    if platform.system() != "Linux" or platform.machine() not in rules.ARCHES:
        machine = f"{platform.system()} on {platform.machine()}"
        raise RefusedError(f"torchkiln runs on Linux on {' or '.join(rules.ARCHES)}, not on {machine}.")
    return rules.ARCHES[platform.machine()]


def has_glibc(version: str) -> bool:
    return Version(platform.libc_ver()[1] or "0") >= Version(version)


def runs(cpu: rules.Cpu) -> bool:
    """Whether this machine's processor has the instructions of a CPU level of its own architecture."""
    return bool(re.search(cpu.cpuinfo, Path("/proc/cpuinfo").read_text(encoding="utf-8")))


def free_memory() -> int:
    """What is free, within the limits of this process's control groups."""
    files = (group / name for group in _own_cgroups() for name in ("memory.max", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().available, *(limit for file in files for limit in _numbers(file))])


def default_jobs() -> int:
    """As many compile jobs as the allowed cores and the free memory hold."""
    quotas = (_numbers(group / "cpu.max") for group in _own_cgroups())
    cores = [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return max(1, min(len(os.sched_getaffinity(0)), *cores, free_memory() // JOB_MEMORY))


def _own_cgroups() -> list[Path]:
    """This process's control groups and their ancestors, any of which may hold a scheduler's limit."""
    groups = []
    for line in Path("/proc/self/cgroup").read_text(encoding="utf-8").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(controllers, path.lstrip("/"))
        groups += [_CGROUP / level for level in (group, *group.parents)]
    return groups


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in file.read_bytes().split() if word.isdigit()] if file.is_file() else []
