"""torchkiln, installed outside the checkout, carries all that a build needs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_builds_probe_for_power(kiln, tmp_path, origin):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    requirement = f"git+{CHECKOUT.as_uri()}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT], check=True)
        [requirement] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run([*pip, "--python", tmp_path / "venv/bin/python", "install", requirement], check=True)

    # A CPU level that no other test builds for, so that it cannot be up to date in the channel.
    cpu = {"wheel": "power8", "git": "power10"}[origin]
    arguments = kiln.command("build", "--arch", "ppc64le", "probe", "--cpu", cpu, "--json")[3:]
    done = json.loads(subprocess.check_output([tmp_path / "venv/bin/torchkiln", *arguments], cwd=tmp_path))
    assert (done["steps"][-1]["action"], done["packages"][-1]["published"]) == ("build", True)
