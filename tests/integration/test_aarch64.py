"""Wheels for PyPI's aarch64 torch, cross-compiled and run under QEMU."""

import platform
import subprocess
from dataclasses import replace

import pytest
from outcomes import published, with_status

from torchkiln.catalog import rules
from torchkiln.model.request import Request
from torchkiln.plan.select import choose
from torchkiln.solve.inputs import Store
from torchkiln.solve.toolchain.gcc import resolve_gcc
from torchkiln.solve.toolchain.qemu import resolve_emulator

slow = pytest.mark.slow
ARM = ("--arch", "aarch64")
HOPPER = (*ARM, "--torch-version", "2.11.0", "--cuda", "13.0")


def levels(package, op):
    detail = with_status(package["smoke"])[f"deepspeed.{op}"]
    return [part.partition(":")[0] for part in detail.split("; ") if " within " in part]


@pytest.mark.parametrize(("cell", "cuda"), [(ARM, None), (HOPPER, "13.0")])
def test_deepspeed_plans_on_pypis_torch(new_kiln, cell, cuda):
    plan = new_kiln("plan", *cell)
    assert (plan["format"], plan["torch"]["cuda"]) == ("wheel", cuda)
    assert not any("cannot be built" in note for note in plan["notes"])


def test_an_arm_host_gets_a_compiler_that_runs_on_it(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    gcc = resolve_gcc(
        Store(Request(cache_dir=cache_dir, channel_dir=tmp_path)), rules.arches()["aarch64"], "13"
    )
    assert gcc.version.startswith("13.")
    assert {package.entry["subdir"] for package in gcc.bundles[0].conda} == {"linux-aarch64", "noarch"}


@slow
@pytest.mark.parametrize(("word", "adam"), [("deepspeed", ["sve"]), ("deepspeed=0.16.9", [])])
def test_the_optimizers_are_right_at_each_level_and_train(kiln, word, adam):
    package = published(kiln("build", word, *ARM), "deepspeed")
    assert package["status"] == "run under emulation"
    assert "page-size" in with_status(package["audit"])
    assert "deepspeed.zero2_offload" in with_status(package["smoke"])
    assert levels(package, "cpu_adam") == ["default", "neon", *adam]
    assert levels(package, "cpu_adagrad") == levels(package, "cpu_lion") == ["default", "neon"]


PICKED = """
import importlib.util, pathlib, site, torch
[file] = pathlib.Path(site.getsitepackages()[0]).glob("deepspeed/ops/adam/cpu_adam_op.*.so")
spec = importlib.util.spec_from_file_location("cpu_adam_op", file)
spec.loader.exec_module(op := importlib.util.module_from_spec(spec))
weights, gradients, *state = torch.ones(999), torch.ones(999), torch.zeros(999), torch.zeros(999)
settings = (0.5, 0.9, 0.999, 1e-8, 0.0, True)
op.create_adam(0, *settings, False)
op.adam_update(0, 1, *settings, weights, gradients, *state)
print(op.simd, torch.allclose(weights, gradients / 2))
"""


@slow
def test_a_venv_that_is_made_here_picks_the_level_of_each_node(kiln, store, tmp_path):
    kiln = replace(kiln, channel=tmp_path / "channel")
    kiln("build", *ARM, "--ops", "cpu_adam")
    kiln("env", tmp_path / "venv", *ARM)
    cell = choose(Request(packages=["probe"], arch="aarch64")).cell
    emulator = resolve_emulator(store, cell, rules.debian().glibc).command(store)
    for cpu, level in {"neoverse-n1": "neon", "neoverse-v1": "sve", "neoverse-n2": "neon"}.items():
        command = [*emulator, "-cpu", cpu, tmp_path / "venv/bin/python", "-c", PICKED]
        assert subprocess.check_output(command, text=True).split() == [level, "True"]


@slow
def test_the_cuda_ops_are_built_for_hopper(kiln):
    done = kiln("build", "deepspeed", "causal-conv1d", *HOPPER)
    deepspeed, conv = published(done, "deepspeed"), published(done, "causal-conv1d")
    for package in (deepspeed, conv):
        assert "sm_90" in with_status(package["audit"])["gpu-code"]
    assert "fused_adam" in with_status(deepspeed["smoke"])["deepspeed.ops"]
    assert "causal-conv1d.modules" in with_status(conv["smoke"])
