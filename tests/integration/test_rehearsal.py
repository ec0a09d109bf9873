"""Every GPU check of the smoke suite passes on a right stand-in for the GPU, and fails on wrong ones.

The stand-ins are in `rehearsal/`. A check that has none there fails here.
"""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from shipped import CATALOG, DEEPSPEEDS, archive, series

from torchkiln.smoke.suite import Suite
from torchkiln.store.trees import Tree


def gpu_checks():
    """DeeperSpeed's are DeepSpeed's functions under other names, and are left out."""
    code = (
        "from kiln_smoke.__main__ import *; print(*(c.name for c in load_cases(list(packages())) if c.gpu))"
    )
    with tempfile.TemporaryDirectory() as folder:
        variables = {"PYTHONPATH": str(Suite(CATALOG).export(Path(folder, "smoke.pyz")))}
        names = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split()
    return sorted(name for name in names if not name.startswith("deeperspeed."))


GPU_CHECKS = gpu_checks()
TRITON_CHECKS = [name for name in GPU_CHECKS if name.startswith("triton.")]
# A GPU node runs other code in the first of the added checks. The others test the CPU optimizers.
DEEPSPEED_CHECKS = [
    *(name for name in GPU_CHECKS if name.startswith("deepspeed.")),
    *(f"deepspeed.{name}" for name in ("zero2_offload", "cpu_adam", "cpu_adagrad", "cpu_lion")),
]
OTHER_CHECKS = [name for name in GPU_CHECKS if name not in (*TRITON_CHECKS, *DEEPSPEED_CHECKS)]

DEEPSPEED_NEEDS = [
    *("einops==0.8.1", "hjson==3.1.0", "msgpack==1.1.0", "packaging==24.2", "psutil==6.1.1"),
    *("py-cpuinfo==9.0.0", "pydantic==2.10.6", "setuptools==75.8.0", "tqdm==4.67.1"),
]
# The releases that do not run on the peer, and what they run on.
OLDER_TORCHES = {
    "0.14.2": ("pytorch 2.3.* cpu_*", "python 3.11.*", "numpy <2"),
    "0.12.4": ("pytorch 2.3.* cpu_*", "python 3.11.*", "numpy <2"),
    "0.3.15": ("pytorch 1.13.* cpu_*", "python 3.11.*", "numpy <2"),
}
# The newest release, and one whose ZeRO starts with an empty step.
QUICK_RELEASES = ("0.20.4", "0.12.4")


def checks_of_each_release():
    for release, row in DEEPSPEEDS.items():
        for name in DEEPSPEED_CHECKS:
            op = name.partition(".")[2]
            is_op = any(op in other.op_table for other in DEEPSPEEDS.values())
            if op in row.op_table or not is_op:
                yield pytest.param(release, name, marks=[] if release in QUICK_RELEASES else pytest.mark.slow)


RELEASE_CHECKS = list(checks_of_each_release())


@pytest.fixture(scope="module")
def rehearse(suite, tmp_path_factory):
    """One process runs all the checks that it is given, because PyTorch takes seconds to import."""

    @functools.cache
    def run(prefix, folders, *names):
        scratch = tmp_path_factory.mktemp("rehearsal")
        (scratch / "rehearsal").symlink_to(Path(__file__).with_name("rehearsal"))
        path = os.pathsep.join(map(str, [scratch, suite, *folders]))
        variables = {"PATH": os.defpath, "HOME": str(scratch), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        command = [prefix / "bin/python", "-m", "rehearsal", scratch / "report.json", *names]
        done = subprocess.run(command, cwd=scratch, env=variables, capture_output=True, text=True)
        (scratch / "log").write_text(done.stdout + done.stderr)
        assert done.returncode == 0, done.stderr[-5000:]
        return json.loads((scratch / "report.json").read_text())

    return run


@pytest.fixture(scope="module")
def deepspeed(store, peer, apply_patches, tmp_path_factory):
    """Gives an environment for a release, and the folders with its patched source and what that imports."""
    needs = tmp_path_factory.mktemp("needs")
    pip = [sys.executable, "-m", "pip", "--python", peer / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-compile", "--target", needs, *DEEPSPEED_NEEDS], check=True)

    @functools.cache
    def install(release):
        tree = tmp_path_factory.mktemp("deepspeed") / release
        Tree("deepspeed", archive(release)).unpack(store.downloader, tree)
        apply_patches(series("deepspeed", release), tree)
        # The archive holds these twice, and a build takes the patched ones.
        for folder in ("ops/op_builder", "accelerator"):
            if (copy := tree / "deepspeed" / folder).exists():
                shutil.copytree(tree / copy.name, copy, dirs_exist_ok=True)
        specs = OLDER_TORCHES.get(release)
        return store.install(store.tools("peer", *specs)) if specs else peer, (tree, needs)

    return install


def require_right_verdicts(scenes):
    assert any(not scene["complaint"] for scene in scenes), "rehearsal/ has no right stand-in for this check"
    assert any(scene["complaint"] for scene in scenes), "rehearsal/ has no wrong stand-in for this check"
    mistaken = [
        f"when it {scene['name']}, the check {scene['status']}: {scene['detail']}"
        for scene in scenes
        if scene["status"] != ("failed" if scene["complaint"] else "passed")
        or not re.search(scene["complaint"], scene["detail"])
    ]
    assert not mistaken, "\n".join(mistaken)


@pytest.mark.parametrize("name", OTHER_CHECKS)
def test_a_check_tells_right_from_wrong(rehearse, peer, name):
    require_right_verdicts(rehearse(peer, (), *OTHER_CHECKS)[name])


@pytest.mark.parametrize("name", TRITON_CHECKS)
def test_a_check_of_triton_tells_right_from_wrong(rehearse, peer, official_triton, name):
    require_right_verdicts(rehearse(peer, (official_triton,), *TRITON_CHECKS)[name])


@pytest.mark.parametrize(("release", "name"), RELEASE_CHECKS)
def test_a_check_of_deepspeed_tells_right_from_wrong(rehearse, deepspeed, release, name):
    names = [param.values[1] for param in RELEASE_CHECKS if param.values[0] == release]
    require_right_verdicts(rehearse(*deepspeed(release), *names)[name])


@pytest.mark.slow
def test_the_base_of_deeperspeed_2_trains_on_our_pytorch_for_power(rehearse, on_our_pytorch_for_power):
    """The release trains only on a GPU, so that is a stand-in; its optimizer is real."""
    prefix = on_our_pytorch_for_power("deepspeed=0.12.4")
    assert list(prefix.glob("lib/python3.11/site-packages/deepspeed/ops/adam/cpu_adam_op.*powerpc64le*.so"))
    require_right_verdicts(rehearse(prefix, (), name := "deepspeed.zero2_offload")[name])


def test_a_fused_optimizer_is_given_a_long_tensor_in_pieces(deepspeed):
    prefix, (tree, _) = deepspeed(QUICK_RELEASES[0])
    program = """
import operands, torch
operands.PIECE = 5
weights = torch.arange(12.0).view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
def op(chunk, flag, lists):
    print([piece.numel() for piece in lists[1]])
    for gradient, piece in zip(*lists):
        piece -= gradient
operands.launch(op, 0, None, [[weights.contiguous()], [weights]])
print(weights.count_nonzero().item())
"""
    command = [prefix / "bin/python", "-c", program]
    assert subprocess.check_output(command, cwd=tree / "deepspeed/ops/adam", text=True) == "[5, 5, 2]\n0\n"
