import os
from types import SimpleNamespace

import psutil
import pytest

from torchkiln import host

GIB = 1 << 30


@pytest.mark.parametrize(
    ("limits", "jobs"),
    [
        ({}, 32),
        ({"memory.max": "max", "cpu.max": "max 100000"}, 32),
        ({"memory.max": str(13 * GIB)}, 4),
        ({"memory.limit_in_bytes": str(GIB)}, 1),
        ({"cpu.max": "250000 100000"}, 3),
    ],
)
def test_jobs_follow_the_limits_of_the_control_group(tmp_path, monkeypatch, limits, jobs):
    for name, text in limits.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_own_cgroups", lambda: [tmp_path])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    assert host.default_jobs() == jobs
