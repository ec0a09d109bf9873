"""No mirror has DeeperSpeed, so the DeepSpeed releases that it forks from serve as users' trees."""

import subprocess
import sys

import pytest
from outcomes import published, with_status
from shipped import archive

from torchkiln.model.sources import Source
from torchkiln.store.trees import Tree

PROTOBUF = Source(
    "pypi",
    "protobuf/protobuf-4.25.3.tar.gz",
    "25b5d0b42fd000320bd7830b349e3b696435f3b329810427a6bcce6a5492cc5c",
)
LOG_A_SCALAR = """\
from deepspeed.runtime.engine import SummaryWriter
SummaryWriter(log_dir="events").add_scalar("loss", 1.0, 1)
print("trained")"""


def test_a_commit_that_cannot_be_fetched_stops_the_build_before_it_compiles(new_kiln):
    assert "--source deeperspeed=" in new_kiln("build", "deeperspeed", status=1)["error"]
    assert not list(new_kiln.channel.rglob("*.conda"))


def build(kiln, store, base, *options):
    source = f"deeperspeed={store.downloader.get(archive(base))}"
    package = published(kiln("build", "deeperspeed", "--source", source, *options), "deeperspeed")
    return {name.partition(".")[2] for name in with_status(package["smoke"])}


@pytest.mark.slow
def test_0_3_15_works_on_power_with_a_missing_or_broken_tensorboardx(
    kiln, store, toolchains, power_env, tmp_path
):
    assert build(kiln, store, "0.3.15", "--arch", "ppc64le") >= {"import", "ops", "ds_report", "cpu_adam"}
    [include] = power_env("deeperspeed").glob("include/python3*")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*pip, "tensorboardX==1.8", "six"], check=True)
    # Only protobuf's compiled part refuses old code, and no wheel has it for POWER.
    Tree("protobuf", PROTOBUF).unpack(store.downloader, protobuf := tmp_path / "protobuf")
    (protobuf / "google/_upb").mkdir(exist_ok=True)
    headers = (".", "utf8_range", "../env/include", include)
    sources = [file for file in protobuf.rglob("*.c") if not file.name.endswith("main.c")]
    flags = ["-shared", "-fPIC", "-w", "-std=gnu99", *(f"-I{folder}" for folder in headers)]
    command = [toolchains("ppc64le").cc, *flags, *sources, "-o", "google/_upb/_message.so"]
    subprocess.run(command, cwd=protobuf, check=True)

    for path, cause in (("", "ModuleNotFoundError"), ("site:protobuf", "TypeError: Descriptors cannot")):
        command = [tmp_path / "env/bin/python", "-c", LOG_A_SCALAR]
        done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": path}, capture_output=True, text=True)
        assert done.stdout.endswith("trained\n"), done.stderr
        assert done.stderr.count(f"going on without tensorboardX ({cause}") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("base", "trains"), [("0.12.4", set()), ("0.16.5", {"zero2_offload", "zero2_cpu"})])
def test_the_later_lines_work_on_a_cpu(kiln, store, base, trains):
    wanted = {"ds_report", "cpu_adam", "cpu_adagrad", "cpu_lion", "async_io", "init_distributed", *trains}
    assert build(kiln, store, base, "--arch", "x86_64") >= wanted
