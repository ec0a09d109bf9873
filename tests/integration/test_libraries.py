"""The libraries that a training job on POWER needs, from their real sources."""

import json
import os
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from outcomes import published, with_status

from torchkiln.catalog.power_base import power_base
from torchkiln.catalog.render import Rendered
from torchkiln.catalog.rules import Pin, arches
from torchkiln.model.request import Request
from torchkiln.plan.mpi import with_site_mpi
from torchkiln.plan.select import choose
from torchkiln.plan.supply import resolver_for
from torchkiln.solve.inputs import Store

slow = pytest.mark.slow
X86 = ("--torch-version=2.6.0",)
POWER = ("--arch=ppc64le", "--glibc=2.17", "--gcc=13")
MPICH = Pin(
    path="pool/main/m/mpich/mpich_4.3.0+really4.2.1.orig.tar.xz",
    sha256="336c6609d6f9f5b6a668d9d8654f26eb381552de08ff853f41e6af27f5a99b9f",
    size=24_421_244,
)
BASE_MODULES = """
import io
import huggingface_hub, numpy, regex, safetensors.numpy
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

def test_tokenizers_and_regex():
    tokenizer, text = ByteLevelBPETokenizer(), "der töpfer brennt"
    tokenizer.train_from_iterator([text] * 3, show_progress=False)
    assert [tokenizer.decode([n]) for n in tokenizer.encode(text).ids] == regex.findall(r" ?\\p{L}+", text)

def test_safetensors():
    saved = safetensors.numpy.save({"a": numpy.arange(3.0)})
    assert safetensors.numpy.load(saved)["a"].tolist() == [0, 1, 2]

def test_pillow():
    slopes = numpy.add.outer(numpy.arange(40), numpy.arange(56))[..., None] * numpy.array([1, 2, 0])
    for kind, limit in (("png", 0), ("jpeg", 8)):
        Image.fromarray(slopes.astype("uint8")).save(file := io.BytesIO(), kind, quality=95)
        assert abs(numpy.asarray(Image.open(file)) - slopes).max() <= limit
"""


def test_a_mirror_without_power_builds_gets_them_from_the_base_channel(new_kiln):
    steps = new_kiln("plan", "transformers", "accelerate", "torchvision", *POWER)["steps"]
    assert {row.name for row in power_base().package if row.fallback} <= {step["package"] for step in steps}


def test_the_extensions_of_a_plan_share_one_build_of_pytorch(new_kiln):
    """Solved apart, these two take different builds of this release."""
    places = {"cache_dir": new_kiln.cache, "channel_dir": new_kiln.channel}
    request = Request(packages=["deepspeed", "transformers"], torch_version="2.6.0", **places)
    choice = choose(request, store := Store(request))
    resolver = resolver_for(choice, store)
    jobs = map(resolver.resolve, request.packages)
    assert len({item.pin for job in jobs for item in job.environment if item.name == "pytorch"}) == 1


def test_an_mpi_that_cannot_serve_is_refused_before_the_build(new_kiln, toolchains, tmp_path):
    def error(*words):
        return new_kiln("plan", *words, status=2)["error"]

    home = tmp_path / "mpi"
    assert "Give --mpi DIR" in error("mpi4py", *X86)
    assert "links to an MPI" in error("probe", "--mpi", home)
    assert "lacks include/mpi.h" in error("mpi4py", *X86, "--mpi", home)
    assert "search path cannot hold" in error("mpi4py", *X86, "--mpi", tmp_path / "a:$ORIGIN")
    for file in (home / "include/mpi.h", library := home / "lib64/libmpi_ibm.so"):
        file.parent.mkdir(parents=True)
        file.write_text("int MPI_Init;\n")
    assert "is no shared library" in error("mpi4py", *X86, "--mpi", home)
    subprocess.run([toolchains().cc, "-shared", "-xc", home / "include/mpi.h", "-o", library], check=True)
    assert "is not for ppc64le" in error("mpi4py", *POWER, "--mpi", home)

    before = new_kiln("plan", "mpi4py", *X86, "--mpi", home)["steps"][-1]
    (home / "include/mpi.h").write_text("int MPI_Init, MPI_Session_init;\n")
    after = new_kiln("plan", "mpi4py", *X86, "--mpi", home)["steps"][-1]
    assert before["package"] == "mpi4py" and before["build"] != after["build"]

    places = {"cache_dir": new_kiln.cache, "channel_dir": new_kiln.channel}
    store = Store(request := Request(packages=["mpi4py"], torch_version="2.6.0", mpi=home, **places))
    package = resolver_for(choose(request, store), store).resolve("mpi4py").package
    own = {"missing_dso_allowlist": ["libfabric.so.1"], "rpath_allowlist": ["/opt/fabric"]}
    package = with_site_mpi(replace(package, rendered=Rendered({"build": {"dynamic_linking": own}})), home)
    both = {"rpath_allowlist": ["/opt/fabric", str(library.parent)]}
    assert package.rendered.document["build"]["dynamic_linking"] == own | both


@slow
@pytest.mark.parametrize(
    ("name", "cell", "checks"),
    [
        ("accelerate", X86, ["accumulation"]),
        ("transformers", X86, ["tokenizer", "model"]),
        ("sentencepiece", X86, ["modules", "training"]),
        ("sentencepiece", POWER, ["modules", "training"]),
        ("dynet", POWER, ["modules", "gradients"]),
        ("pyarrow", POWER, ["modules", "parquet", "tables"]),
    ],
)
def test_a_library_is_built(kiln, name, cell, checks):
    package = published(kiln("build", name, *cell), name)
    assert list(with_status(package["smoke"])) == [f"{name}.{check}" for check in checks]


@slow
def test_the_base_channels_modules_work_without_a_pytorch(kiln, tmp_path):
    (script := tmp_path / "base.py").write_text(BASE_MODULES, encoding="utf-8")
    names = ("huggingface-hub", "libpng", "numpy", "pillow", "regex", "safetensors", "tokenizers")
    words = [f"--test=sentencepiece={script}", *(f"--requires=sentencepiece={name}" for name in names)]
    package = published(kiln("build", "sentencepiece", *POWER, *words), "sentencepiece")
    assert "sentencepiece.test-base" in with_status(package["smoke"])


@pytest.fixture(scope="module")
def power_mpich(store, toolchains, tmp_path_factory):
    """With sockets alone, and without optimisation, for a short build."""
    tmp_path = tmp_path_factory.mktemp("mpich")
    with tarfile.open(store.downloader.get(MPICH.file)) as archive:
        archive.extractall(tmp_path / "source", filter="tar")
    [source], home = (tmp_path / "source").iterdir(), tmp_path / "mpich"
    options = [
        *(f"--host={arches()['ppc64le'].triple}", f"--prefix={home}", f"CC={toolchains('ppc64le').cc}"),
        *("--with-device=ch3:sock", "--with-pm=none", "--with-datatype-engine=dataloop", "--without-hwloc"),
        *(f"--disable-{part}" for part in ("cxx", "doc", "fortran", "romio", "static")),
        "--enable-fast=O0",
    ]
    for command in (["./configure", *options], ["make", f"-j{os.cpu_count()}", "install"]):
        subprocess.run(command, cwd=source, check=True, stdout=subprocess.DEVNULL)
    return home


@slow
def test_mpi4py_is_cross_built_on_an_mpich_for_power(kiln, power_mpich):
    done = kiln("build", "mpi4py", *POWER, "--mpi", power_mpich)
    package = published(done, "mpi4py")
    assert with_status(package["audit"])["site-library"] == f"uses {power_mpich}/lib/libmpi.so.12"
    assert with_status(package["smoke"])["mpi4py.messages"].startswith("MPICH 4.2.1")


def train_a_neox_model(prefix, tmp_path):
    """On text from Parquet, beside a broken wandb."""
    [site] = prefix.glob("lib/python3.[0-9][0-9]/site-packages")
    (site / "wandb.py").write_text("raise TypeError('Descriptors cannot be created directly.')\n")
    command = [prefix / "bin/python", Path(__file__).with_name("neox_training.py"), tmp_path]
    variables = {"PATH": str(prefix / "bin"), "HOME": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "going on without wandb" in done.stdout + done.stderr
    [outcome] = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"stage"')]
    first, last = outcome.pop("losses")
    assert outcome == {"stage": 2, "offload": True, "optimizer": "DeepSpeedCPUAdam"}
    assert last < first / 2


@slow
def test_a_neox_model_trains_on_x86_64(kiln, tmp_path):
    kiln("build", "deepspeed", "transformers", "--requires=transformers=pyarrow", *X86)
    kiln("env", prefix := tmp_path / "env", *X86)
    train_a_neox_model(prefix, tmp_path)


@slow
def test_one_power_environment_trains_a_neox_model_and_has_every_library(
    kiln, on_our_pytorch_for_power, power_mpich, tmp_path
):
    names = ["transformers", "accelerate", "sentencepiece", "pyarrow", "torchvision", "dynet", "mpi4py"]
    prefix = on_our_pytorch_for_power("deepspeed", *names, "--mpi", power_mpich)
    assert not [file for name in ("*cc", "*c++", "*g++", "ninja") for file in prefix.glob(f"bin/{name}")]
    train_a_neox_model(prefix, tmp_path)
    command = [prefix / "bin/python", kiln.channel / "smoke.pyz", "--emulated", "--json", *names]
    checks = json.loads(subprocess.check_output(command, env={"HOME": str(tmp_path)}))["checks"]
    assert {check["name"].partition(".")[0] for check in checks} == set(names)
    assert [check["name"] for check in checks if check["status"] != "passed"] == ["torchvision.gpu_operators"]
