"""Extensions on the generic builder: folders of our own, and the real sources of PyPI and Debian."""

import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from outcomes import published, with_status

from torchkiln.solve.pypi import WheelTarget
from torchkiln.solve.wheels import lacking, version_of

slow = pytest.mark.slow
FOLDER = Path(__file__).parents[1] / "extensions"
CPU = ("--torch-version", "2.6.0")
CUDA = ("--cuda", "12.4", "--gcc", "12", "--gpu-arch", "8.0", "--torch-version", "2.5.1")
WHEELS = (
    "--cuda",
    "13.0",
    "--gpu-arch",
    "H100",
    "--torch-version",
    "2.11.0",
    "--python",
    "3.12",
    "--format",
    "wheel",
)
POWER = ("--arch", "ppc64le")
SCALE = (
    FOLDER / "scale",
    "--build-env=scale=CXXFLAGS=-DFACTOR=3",
    f"--test=scale={FOLDER / 'check_scale.py'}",
)


def extension(done, name):
    package = published(done, name)
    assert "modules" in with_status(package["audit"])
    return package


@pytest.fixture
def prebuilt(tmp_path):
    """The address of a wheel that a project would gladly download."""
    (tmp_path / "prebuilt.whl").touch()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/prebuilt.whl"
        server.shutdown()


def test_a_folder_is_built_offline_and_then_known_by_its_name(new_kiln, prebuilt, tmp_path):
    folder = shutil.copytree(FOLDER / "scale", tmp_path / "My Op")
    (folder / "scale/_core.cpython-311-x86_64-linux-gnu.so").write_text("from an earlier build")
    request = (folder, *SCALE[1:], *CPU, f"--build-env=scale=SCALE_PREBUILT={prebuilt}")
    new_kiln("fetch", *request)
    done = new_kiln("build", *request, "--offline", env={**os.environ, "HF_TOKEN": "s3cret"})
    package = extension(done, "scale")
    assert package["version"] == "1.2.0"
    checks = {"scale.modules": "loaded scale._core, scale", "scale.test-check_scale": "2 of 2 tests passed"}
    assert with_status(package["smoke"]) == checks

    shutil.rmtree(folder)
    new_kiln("env", tmp_path / "env", "scale")
    suite = [tmp_path / "env/bin/python", new_kiln.channel / "smoke.pyz", "--json", "scale"]
    assert with_status(json.loads(subprocess.check_output(suite))["checks"]) == checks


@slow
def test_a_test_that_fails_keeps_it_out_of_the_channel(new_kiln):
    error = new_kiln("build", SCALE[0], SCALE[2], *CPU, status=1)["error"]
    assert "scale.test-check_scale" in error
    assert not list(new_kiln.channel.glob("linux-64/scale-*"))


@slow
@pytest.mark.parametrize("cell", [CUDA, WHEELS], ids=["conda", "wheel"])
def test_it_gets_the_cells_gpus_and_owes_its_gpu_test(kiln, cell):
    done = kiln("build", *SCALE, f"--gpu-test=scale={FOLDER / 'check_scale_on_gpu.py'}", *cell)
    package = extension(done, "scale")
    assert "gpu-code" in with_status(package["audit"])
    assert "scale._core" in with_status(kiln("audit", package["file"])["checks"])["modules"]
    assert package["gpu_tests_owed"] == ["scale.gpu-test-check_scale_on_gpu"]
    assert "scale.test-check_scale" in with_status(kiln("smoke", "scale", *cell)["checks"])


@slow
def test_it_is_cross_built_for_power(kiln):
    package = extension(kiln("build", *SCALE, *POWER), "scale")
    assert package["status"] == "run under emulation"
    assert "scale.test-check_scale" in with_status(package["smoke"])


@slow
def test_one_that_drops_its_cuda_code_is_refused(new_kiln):
    error = new_kiln("build", SCALE[0], "--build-env=scale=SCALE_WITHOUT_CUDA=1", *WHEELS, status=1)["error"]
    assert "its source has csrc/kernel.cu, and no module holds GPU code" in error
    assert not list(new_kiln.channel.glob("wheels/*/scale/*.whl"))


@slow
def test_a_requirement_that_only_code_knows_is_asked_for(new_kiln, tmp_path):
    script = shutil.copytree(FOLDER / "scale", tmp_path / "scale") / "setup.py"
    script.write_text(script.read_text().replace('["torch", ', '["torch", "ein" + "ops", '))
    error = new_kiln("build", script.parent, *CPU, status=1)["error"]
    assert "--requires scale=einops --requires 'scale=typing_extensions>=4'" in error
    added = ("--requires", "scale=einops", "--requires", "scale=typing_extensions>=4")
    extension(new_kiln("build", script.parent, *CPU, *added), "scale")


@slow
@pytest.mark.parametrize("cell", [CPU, WHEELS, POWER], ids=["conda", "cuda-wheel", "ppc64le"])
def test_a_cmake_project_is_built(kiln, cell):
    package = extension(kiln("build", FOLDER / "scale-cmake", *cell), "scale-cmake")
    assert with_status(package["smoke"]) == {"scale-cmake.modules": "loaded scale_cmake.libops"}
    assert ("gpu-code" in with_status(package["audit"])) == (cell == WHEELS)


@slow
@pytest.mark.parametrize("cell", [CPU, WHEELS], ids=["conda", "wheel"])
def test_an_extension_may_require_another_of_the_plan(kiln, cell, tmp_path):
    words = (FOLDER / "scale-cmake", FOLDER / "scale", "--requires=scale-cmake=scale")
    (tmp_path / "both.py").write_text("import scale")
    done = kiln("build", *words, f"--test=scale-cmake={tmp_path / 'both.py'}", *cell)
    assert [package["package"] for package in done["packages"]][-2:] == ["scale", "scale-cmake"]
    assert "scale-cmake.test-both" in with_status(extension(done, "scale-cmake")["smoke"])


@slow
@pytest.mark.parametrize(
    ("name", "cell", "checks"),
    [
        ("causal-conv1d", WHEELS, ["modules"]),
        ("torch-scatter", WHEELS, ["modules", "reductions"]),
        ("torch-scatter", POWER, ["modules", "reductions"]),
        ("torchvision", CPU, ["modules", "operators", "images"]),
    ],
)
def test_a_recipe_builds_its_real_source(kiln, name, cell, checks):
    package = extension(kiln("build", name, *cell), name)
    assert list(with_status(package["smoke"])) == [f"{name}.{check}" for check in checks]


@slow
@pytest.mark.parametrize("word", ["torchsort=0.1.9", "torch-spline-conv=1.2.2", "grouped-gemm=0.3.0"])
def test_a_project_on_pypi_needs_no_recipe(kiln, word):
    package = extension(kiln("build", f"pypi:{word}", *WHEELS), name := word.partition("=")[0])
    assert "gpu-code" in with_status(package["audit"])
    assert f"{name}.modules" in with_status(package["smoke"])


def test_a_project_on_pypi_plans_from_the_lock_file(new_kiln):
    request = ("pypi:torchsort=0.1.9", "--requires=torchsort=msgpack", *CPU)
    steps = new_kiln("fetch", *request)["steps"]
    assert (steps[-1]["package"], steps[-1]["version"]) == ("torchsort", "0.1.9")
    assert "msgpack-python" in (new_kiln.channel / "kiln.lock").read_text()
    assert new_kiln("plan", *request, "--offline")["steps"] == steps


def test_a_dependency_that_conda_forge_lacks_is_named_with_a_cure(new_kiln):
    error = new_kiln("plan", SCALE[0], "--requires=scale=einops>999", *CPU, status=2)["error"]
    assert "It has no einops >999" in error
    assert "--format wheel takes it from PyPI" in error


def test_a_wheel_takes_the_release_of_a_dependency_that_fits_its_torch(store):
    installed = {"torch": "2.6.0", "numpy": "2.0", "pillow": "11.0"}
    wheels, unserved = lacking(["torchvision<0.23"], installed, WheelTarget("x86_64", "3.11", "2.28"), store)
    assert (list(map(version_of, wheels)), unserved) == (["0.21.0"], ())
