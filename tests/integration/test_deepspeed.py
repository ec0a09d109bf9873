"""DeepSpeed's real source. The quick ppc64le build is in test_offline.py."""

import subprocess
import tarfile

import pytest

from torchkiln import resources, rules
from torchkiln.fetch.sources import Source


@pytest.mark.parametrize("version", rules.DEEPSPEEDS)
def test_the_patches_apply_without_fuzz(store, tmp_path, version):
    source = Source("pypi", f"deepspeed/deepspeed-{version}.tar.gz", rules.DEEPSPEEDS[version].sha256)
    with tarfile.open(store.downloader.get(source)) as archive:
        archive.extractall(tmp_path, filter="data")
    patch = store.install(store.tools("patch", "patch")) / "bin/patch"
    for file in resources.patches_for("deepspeed", version):
        assert not file.read_text().startswith("---"), f"{file.name} does not say why"
        command = [patch, "-p1", "--batch", "--forward", "--fuzz=0", "-i", file]
        subprocess.run(command, cwd=tmp_path / f"deepspeed-{version}", check=True)


def test_the_build_string_follows_the_inputs(new_kiln):
    def planned(*options):
        return {step["package"]: step for step in new_kiln("plan", *options)["steps"]}

    default, fewer = planned(), planned("--ops", "cpu_adam")
    assert planned("--jobs", "1") == default
    assert fewer["probe"] == default["probe"]
    assert fewer["deepspeed"]["build"] != default["deepspeed"]["build"]
    actions = [(name, step["action"]) for name, step in default.items() if name != "hjson-py"]
    assert actions == [("probe", "build"), ("pytorch", "reuse"), ("deepspeed", "build")]
    assert not new_kiln.channel.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "may_skip"),
    [
        ("--arch x86_64", []),
        ("--arch ppc64le", ["deepspeed.async_io"]),
        ("--arch x86_64 --gcc 12 --cuda 12.4 --gpu-arch 7.0,9.0", []),
        ("deepspeed=0.14.2 --arch x86_64 --cuda 11.8 --gpu-arch 8.0", []),
    ],
)
def test_every_default_op_builds_and_works(kiln, options, may_skip):
    result = kiln("build", *options.split())["packages"][-1]
    assert (result["package"], result["published"]) == ("deepspeed", True)
    assert {check["status"] for check in result["audit"]} == {"passed"}
    not_passed = {check["name"] for check in result["smoke"] if check["status"] != "passed"}
    assert not_passed == {*may_skip, *result["gpu_tests_owed"]}
