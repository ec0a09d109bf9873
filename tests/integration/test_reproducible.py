import json
import os
import shutil
from pathlib import Path

from rattler.package_streaming import extract

SECRETS = dict.fromkeys(
    ["HTTPS_PROXY", "PIP_INDEX_URL", "TORCHKILN_CONDA_MIRROR"], "https://me:s3cret@unused.invalid"
)


def files_of(package, folder):
    """The hash of each file that a package installs."""
    extract(package["file"], folder)
    return {
        row["_path"]: row["sha256"] for row in json.loads((folder / "info/paths.json").read_text())["paths"]
    }


def test_a_build_from_a_bundle_in_other_folders_gives_identical_files_and_keeps_no_secret(kiln, tmp_path):
    cell = ("probe", "--arch", "x86_64", "--gcc", "13")
    first = kiln("build", *cell)["packages"][-1]
    kiln("fetch", *cell, "--offline", "--export", tmp_path / "probe.tar")

    other = type(kiln)(tmp_path / "another/cache-with-a-longer-name", tmp_path / "channel")
    try:
        other("fetch", "--import", tmp_path / "probe.tar")
        second = other("build", *cell, "--offline", env={**os.environ, **SECRETS})["packages"][-1]
        logs = [log.read_bytes() for log in other.cache.glob("logs/*")]
    finally:
        shutil.rmtree(other.cache, ignore_errors=True)
        (tmp_path / "probe.tar").unlink()

    compiled = json.loads(Path(f"{second['file']}.json").read_text())["compiler_cache"]
    assert compiled["hits"] == 0 < compiled["misses"]
    assert second["build"] == first["build"]
    files = files_of(first, tmp_path / "first")
    assert {".so", ".pyc"} <= {Path(name).suffix for name in files}
    assert files_of(second, tmp_path / "second") == files

    kept = [file for folder in (other.channel, tmp_path / "second") for file in folder.rglob("*.*")]
    assert logs
    assert not any(b"s3cret" in data for data in [*logs, *(f.read_bytes() for f in kept if f.is_file())])
