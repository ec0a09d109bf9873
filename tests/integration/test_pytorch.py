"""The PyTorch recipe's patches, audit and tests, on the real source and on conda-forge's build of it."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import small_packages
from shipped import CATALOG, archive, changed_files, series

from torchkiln.audit.artefact import Artefact
from torchkiln.audit.features import check_features
from torchkiln.channel.channel import Channel
from torchkiln.channel.shelf import Shelf
from torchkiln.formats import plan_for
from torchkiln.formats.conda.format import CondaFormat
from torchkiln.inspect.elf import read_binary
from torchkiln.model.request import Request
from torchkiln.model.sources import name_of
from torchkiln.plan.jobs import conda_package
from torchkiln.plan.select import choose
from torchkiln.smoke import runner, upstream
from torchkiln.smoke.suite import Suite
from torchkiln.store.trees import Tree

SOURCE = archive("2.6.0", "pytorch")


def run_check(suite, python, name, *folders):
    """One smoke check, as for a cell with CUDA."""
    code = f"""
import json
import kiln_smoke as harness
from kiln_smoke.__main__ import load_cases
[case] = (case for case in load_cases(["pytorch"]) if case.name == "pytorch.{name}")
print(json.dumps(harness.run_case(case, harness.Context(None, dict(cuda="12.4", gpu_archs=["7.0"])))))
"""
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [suite, *folders]))}
    return json.loads(subprocess.check_output([python, "-c", code], env=variables))


def test_the_patches_apply_without_fuzz(store, apply_patches, tmp_path):
    patches = series("pytorch", "2.6.0")
    members = ["--wildcards", *(f"*/{name}" for name in changed_files(patches))]
    subprocess.run(
        ["tar", "xf", store.downloader.get(SOURCE), "--strip=1", *members], cwd=tmp_path, check=True
    )
    apply_patches(patches, tmp_path)
    assert "shift_right<vuint32>" in next(tmp_path.rglob("vec256_int32_vsx.h")).read_text()


def test_the_smoke_checks_pass_on_another_build_but_for_what_we_patch(peer, tmp_path):
    expected = '{"cuda": null, "simd": "avx2"}'
    checks = runner.run_suite(
        Suite(CATALOG), peer, ["pytorch", "--expect", expected], tmp_path, tmp_path / "log"
    )
    assert {check.name: check.detail for check in checks if check.status != "passed"} == {
        "pytorch.cuda_solvers": "this PyTorch has no CUDA",
        "pytorch.complex_functions": "complex acos, asin, atan, reciprocal can be wrong in PyTorch 2.6.0",
    }
    assert len(checks) == 25


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [("0", "passed", "loads with all its symbols"), ("absent()", "failed", "undefined symbol: absent")],
)
def test_the_smoke_checks_load_the_library_that_only_a_gpu_would(
    suite, toolchains, tmp_path, body, status, detail
):
    (library := tmp_path / "torch/lib/libtorch_cuda_linalg.so").parent.mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text("class version:\n    cuda = '12.4'\n")
    source = f"int absent(void); int solve(void) {{ return {body}; }}"
    command = [toolchains().cc, "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    result = run_check(suite, sys.executable, "cuda_solvers", tmp_path)
    assert result["status"] == status
    assert result["detail"].endswith(detail)


def test_the_smoke_checks_find_headers_in_the_prefix_as_conda_forge_has_them(suite, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix := tmp_path / "env"], check=True)
    for name in (
        "torch/__init__.py",
        "torch/share/cmake/Torch/TorchConfig.cmake",
        "env/include/torch/extension.h",
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    result = run_check(suite, prefix / "bin/python", "extension_files", tmp_path)
    assert result["detail"] == "the package lacks include/ATen/ATen.h"


def test_the_smoke_checks_notice_what_a_build_lacks(suite, peer):
    result = run_check(suite, peer / "bin/python", "build")
    assert result["detail"] == "PyTorch 2.6.0 lacks CUDA 12.4, NCCL, code for 7.0"


def test_the_audit_reads_features_from_the_libraries(peer):
    names = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
    binaries = {f"lib/{name}": read_binary(f"lib/{name}", next(peer.rglob(name))) for name in names}
    artefact = Artefact(None, None, binaries, {})
    assert check_features(artefact, ["avx2", "avx512", "onednn"]).status == "passed"
    lacking = check_features(artefact, ["vsx", "cuda"])
    assert lacking.status == "failed"
    assert "no vsx" in lacking.detail
    assert "no cuda: there is no libtorch_cuda.so" in lacking.detail


def test_auditing_a_file_demands_the_features_in_its_record(new_kiln, tmp_path):
    flags = {"KILN_FEATURES": "avx2"}
    file, record = small_packages.make(tmp_path, "pytorch", version="2.6.0", flags=flags)
    Path(f"{file}.json").write_text(record.model_dump_json())
    (check,) = (row for row in new_kiln("audit", file, status=1)["checks"] if row["name"] == "features")
    assert check["status"] == "failed"
    assert "there is no libc10.so" in check["detail"]


def test_our_own_pytorch_comes_before_a_ready_one_while_it_is_up_to_date(store, tmp_path, monkeypatch):
    channel = Channel(tmp_path)

    def planned(*packages):
        request = Request(packages=packages, arch="x86_64", channel_dir=tmp_path)
        _, plan = plan_for(choose(request, store), store)
        return plan.cell, next(step for step in plan.steps if step.package == "pytorch")

    cell, own = planned("pytorch")
    monkeypatch.setattr(Shelf, "records", lambda _: [SimpleNamespace(package="pytorch", cell=cell)])
    assert planned("deepspeed")[1].origin == "conda-forge"
    monkeypatch.setattr(Shelf, "has", lambda shelf, path: (shelf, path) == (channel.main, own.job.path))
    _, reused = planned("deepspeed")
    assert (reused.origin, reused.build) == ("channel", own.build)


@pytest.mark.parametrize("in_the_channel", [False, True])
def test_a_pytorch_that_nobody_named_is_announced_if_it_will_be_built(
    store, tmp_path, monkeypatch, in_the_channel
):
    monkeypatch.setattr(Shelf, "has", lambda *_: in_the_channel)
    request = Request(packages=("deepspeed",), arch="ppc64le", glibc="2.17", channel_dir=tmp_path)
    plan = CondaFormat(request, store).plan(choose(request, store))
    assert any(note.endswith("2.6.0 is built from source.") for note in plan.notes) != in_the_channel


@pytest.fixture(scope="module")
def x86_stack(store, tmp_path_factory):
    """The jobs of the x86_64 cell with CUDA, by package. Nothing is built."""
    request = Request(packages=("pytorch", "deepspeed"), arch="x86_64", gcc="12", cuda="12.4", gpu_arch="9.0")
    request = request.model_copy(update={"channel_dir": tmp_path_factory.mktemp("empty")})
    plan = CondaFormat(request, store).plan(choose(request))
    return {job.package.name: job for job in plan.jobs}


def test_pytorch_declares_the_openmp_runtime_that_it_is_linked_beside(x86_stack):
    job = x86_stack["pytorch"]
    (mutex,) = (package for package in job.environment if package.name == "_openmp_mutex")
    assert set(map(name_of, mutex.entry["depends"])) <= set(map(name_of, conda_package(job).entry["depends"]))


def test_the_stack_solves_beside_conda_forges_transformers_and_accelerate(store, x86_stack):
    own = [conda_package(job) for job in x86_stack.values()]
    specs = [*(package.pin for package in own), "transformers >=4.48", "accelerate >=1.3"]
    solved = store.solve(specs, replace(x86_stack["pytorch"].platform, glibc="2.28"), own)
    assert [package.pin for package in solved if package.name in ("pytorch", "libtorch")] == [
        x86_stack["pytorch"].pin
    ]


OWN_TESTS = """
import os, unittest
class Own(unittest.TestCase):
    def test_crash(self): os._exit(3)
    def test_wrong(self): self.assertEqual(1, 2)
    def test_skip(self): self.skipTest("not today")
for number in range(6):
    setattr(Own, f"test_{number}", lambda self: None)
"""


def draw(prefix, tests, scratch, seed=0):
    scratch.mkdir()
    return upstream.Draw(prefix, tests, scratch, seed, scratch / "log")


def test_a_draw_goes_on_after_a_crash_and_counts_only_passes(peer, tmp_path):
    (tmp_path / "elsewhere.py").write_text(OWN_TESTS)
    (tmp_path / "test_own.py").write_text("from elsewhere import Own")
    checks = draw(peer, tmp_path, tmp_path / "all").run(7, modules=["test_own"])
    others = {check.name.rpartition("_")[2]: check.status for check in checks if check.status != "passed"}
    assert others == {"crash": "failed", "wrong": "failed", "skip": "skipped"}
    assert all(check.name.startswith("test_own.") for check in checks)
    assert "1 != 2" in next(check.detail for check in checks if check.name.endswith("wrong"))
    (crash,) = (check for check in checks if check.name.endswith("crash"))
    assert crash.detail == "it crashed: python exited with status 3"
    assert upstream.verdict(checks, 7, 100).status == "failed"
    assert upstream.verdict(checks, 6, 24).status == "failed"
    assert upstream.verdict(checks, 6, 25).status == "passed"
    runs = [draw(peer, tmp_path, tmp_path / name, seed) for name, seed in (("a", 1), ("b", 1), ("c", 2))]
    first, again, other = (run.run(3, modules=["test_own"]) for run in runs)
    assert first == again != other


def test_a_case_that_hangs_is_not_called_a_crash(peer, tmp_path, monkeypatch):
    monkeypatch.setattr(upstream, "CASE_SECONDS", 1)
    hanging = "import time, unittest\nclass Own(unittest.TestCase):\n    def test(self): time.sleep(600)\n"
    (tmp_path / "test_own.py").write_text(hanging)
    (check,) = draw(peer, tmp_path, tmp_path / "results").run(1, modules=["test_own"])
    assert (check.status, check.detail) == ("failed", "it ran past the limit of 1 s")


@pytest.mark.parametrize(("each", "shares"), [(None, [4, 4]), (3, [3, 5]), (6, [6, 6])])
def test_the_last_file_gives_what_the_others_do_not(peer, tmp_path, each, shares):
    modules = ["test_first", "test_last"]
    for module in modules:
        (tmp_path / f"{module}.py").write_text(OWN_TESTS)
    checks = draw(peer, tmp_path, tmp_path / "results").run(8, modules=modules, each=each)
    passed = [check.name.partition(".")[0] for check in checks if check.status == "passed"]
    assert [passed.count(module) for module in modules] == shares


@pytest.mark.slow
def test_a_draw_of_pytorchs_own_tests_passes_on_another_build(peer, store, tmp_path):
    upstream.unpack_tests(Tree("pytorch", SOURCE), store, tmp_path / "test")
    checks = draw(peer, tmp_path / "test", tmp_path / "results").run(50)
    assert upstream.verdict(checks, 50, 4).status == "passed", checks
    assert {check.name.partition(".")[0] for check in checks} == set(upstream.MODULES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "features"),
    [
        ("--arch ppc64le", "vsx"),
        (
            "--arch x86_64 --gcc 12 --cuda 12.4 --gpu-arch 9.0",
            "avx2, avx512, onednn, cuda, cudnn, nccl, attention, flash",
        ),
    ],
)
def test_a_cell_gets_through_configuring_and_the_feature_check(kiln, cell, features):
    log = Path(kiln("build", "pytorch", *cell.split(), "--configure-only")["log"])
    common = "abi, blas, cblas-dot, lapack, openmp, numpy, gloo, libuv"
    assert f"PyTorch is configured with {common}, {features}" in log.read_text()
