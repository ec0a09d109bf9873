"""Integration tests use real compilers, solvers and registries, and share the user's torchkiln cache."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from torchkiln.catalog.load import load_catalog
from torchkiln.catalog.rules import arch_of
from torchkiln.model.request import Request
from torchkiln.model.sources import Source
from torchkiln.plan.select import choose
from torchkiln.smoke import upstream
from torchkiln.smoke.suite import Suite
from torchkiln.solve.inputs import Store
from torchkiln.solve.toolchain.compilers import make_toolchain
from torchkiln.solve.toolchain.cuda import resolve_cuda
from torchkiln.solve.toolchain.gcc import resolve_gcc
from torchkiln.solve.toolchain.patcher import resolve_patcher
from torchkiln.solve.toolchain.qemu import resolve_emulator

TRITON_WHEEL = Source(
    "pypi",
    "triton/triton-3.2.0-cp311-cp311-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
    "8009a1fb093ee8546495e96731336a33fb8856a38e45bb4ab6affd6dbc3ba220",
    253157636,
)


@pytest.fixture(scope="session")
def cache_dir():
    return Path(os.environ.get("TORCHKILN_CACHE_DIR") or Request().cache_dir).absolute()


@pytest.fixture(scope="session")
def store(cache_dir, tmp_path_factory):
    return Store(Request(cache_dir=cache_dir, channel_dir=tmp_path_factory.mktemp("unused")))


@pytest.fixture(scope="session")
def apply_patches(store):
    def apply(patches, folder):
        for patch in patches:
            resolve_patcher(store).apply(store, patch, folder)

    return apply


@pytest.fixture(scope="session")
def toolchains(store):
    @functools.cache
    def install(arch="x86_64", gcc="13", cuda=None):
        cell = choose(Request(packages=["probe"], arch=arch, gcc=gcc, cuda=cuda), store).cell
        toolkit = resolve_cuda(store, cell, None, math_libraries=False)
        return make_toolchain(store, resolve_gcc(store, arch_of(cell), cell.gcc), toolkit).install(store)

    return install


@pytest.fixture(scope="session")
def peer(store):
    """An environment with conda-forge's PyTorch for the CPU. It is in the cache, so no test may change it."""
    return store.install(
        store.tools("peer", "pytorch ==2.6.0 cpu_*", "python 3.11.*", "numpy", *upstream.TOOLS)
    )


@pytest.fixture(scope="session")
def official_triton(store, peer, tmp_path_factory):
    """A folder with Triton's official wheel installed in it, for Python 3.11."""
    folder = tmp_path_factory.mktemp("triton")
    wheel = folder / TRITON_WHEEL.file_name
    wheel.symlink_to(store.downloader.get(TRITON_WHEEL))
    pip = [sys.executable, "-m", "pip", "--python", peer / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", "--no-index", "--target", folder / "site", wheel], check=True)
    yield folder / "site"
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def suite(tmp_path_factory):
    return Suite(load_catalog()).export(tmp_path_factory.mktemp("suite") / "smoke.pyz")


@pytest.fixture(scope="session")
def install_copy(tmp_path_factory):
    """Gives the program of a new venv, into which pip has installed a requirement."""

    def install(requirement):
        venv = tmp_path_factory.mktemp("installed")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        pip = [sys.executable, "-m", "pip", "--quiet", "--python", venv / "bin/python"]
        subprocess.run([*pip, "install", requirement], check=True)
        return venv / "bin/torchkiln"

    return install


@pytest.fixture(scope="session")
def installed(install_copy):
    """This checkout's torchkiln, installed outside it."""
    return install_copy(Path(__file__).parents[2])


@dataclass(frozen=True)
class Kiln:
    """The command line, in a process of its own, with one cache and one channel."""

    cache: Path
    channel: Path

    def command(self, *arguments):
        places = ["--cache-dir", self.cache, "--channel-dir", self.channel]
        return [sys.executable, "-m", "torchkiln", *map(str, [*arguments, *places])]

    def __call__(self, *arguments, status=0, **options):
        done = subprocess.run(self.command(*arguments, "--json"), capture_output=True, text=True, **options)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)


@pytest.fixture(scope="session")
def kiln(cache_dir, tmp_path_factory):
    """Its channel is shared by the whole session, so that a package is built once."""
    folder = tmp_path_factory.getbasetemp()
    return Kiln(cache_dir, (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "channel")


@pytest.fixture
def new_kiln(cache_dir, tmp_path):
    return Kiln(cache_dir, tmp_path / "channel")


@pytest.fixture
def power_env(kiln, store, tmp_path):
    """Makes tmp_path/env from the channel, with programs that run here."""

    def make(*packages, **options):
        flags = [f"--{key}={value}" for key, value in options.items()]
        kiln("env", prefix := tmp_path / "env", *packages, "--arch=ppc64le", *flags)
        cell = choose(Request(packages=packages, arch="ppc64le", **options), store).cell
        if emulator := resolve_emulator(store, cell, cell.glibc):
            emulator.wrap_programs(store, prefix)
        return prefix

    return make


@pytest.fixture
def on_our_pytorch_for_power(kiln, power_env):
    """Builds packages, which takes hours for PyTorch, and gives an environment of them that runs here."""

    def build(*words):
        kiln("build", *words, "--arch=ppc64le", "--glibc=2.17", "--gcc=13")
        return power_env(glibc="2.17", gcc="13")

    return build
