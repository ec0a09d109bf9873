"""A site's own package, patch and checks, through a torchkiln that is installed outside the checkout."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from outcomes import published, with_status

SITE = Path(__file__).parents[1] / "site"
PACKAGES = ("toy-op", "deepspeed", "--ops", "cpu_adam")


@pytest.fixture
def site(tmp_path):
    return shutil.copytree(SITE, tmp_path / "our site")


@pytest.fixture
def run(installed, new_kiln, tmp_path):
    def run(*arguments):
        words = new_kiln.command(*arguments, "--json")[3:]
        done = subprocess.run([installed, *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def require_published(done, site):
    packages = {name: published(done, name) for name in ("toy-op", "deepspeed")}
    for name, check in [("toy-op", "toy-op.twice"), ("deepspeed", "deepspeed.site")]:
        assert packages[name]["status"] == "run"
        assert check in with_status(packages[name]["smoke"])
        assert "modules" in with_status(packages[name]["audit"])
    assert "deepspeed.cpu_adam" in with_status(packages["deepspeed"]["smoke"])
    record = json.loads(Path(packages["deepspeed"]["file"] + ".json").read_bytes())
    assert list(record["patches"])[-1].endswith("-name-the-site.patch")
    assert record["site_folders"] == [str(site / "recipes/deepspeed"), str(site / "patches/deepspeed")]


def test_they_are_published_as_conda_packages_and_tested_without_the_folder(run, site, new_kiln, tmp_path):
    require_published(run("build", *PACKAGES, "--recipes", site), site)
    shutil.rmtree(site)
    run("build", "probe")
    run("env", tmp_path / "env", "toy-op")
    suite = [tmp_path / "env/bin/python", new_kiln.channel / "smoke.pyz", "--json", "toy-op"]
    assert list(with_status(json.loads(subprocess.check_output(suite))["checks"])) == ["toy-op.twice"]
    assert list(with_status(run("smoke", "toy-op")["checks"])) == ["toy-op.twice"]


@pytest.mark.slow
def test_they_are_published_as_wheels_that_pip_installs(run, site, peer, new_kiln, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run(
        [peer / "bin/python", "-B", "-m", "venv", "--without-pip", "--system-site-packages", venv], check=True
    )
    done = run("build", *PACKAGES, "--recipes", site, "--torch", venv)
    require_published(done, site)
    python, _, _, *words = shlex.split(done["install"])
    subprocess.run(
        [sys.executable, "-m", "pip", "--isolated", "--quiet", "--python", python, *words], check=True
    )
    code = "import torch, toy_op; print(toy_op.twice(torch.ones(1)).item())"
    assert subprocess.check_output([python, "-B", "-c", code], text=True) == "2.0\n"


@pytest.mark.slow
def test_a_wrong_result_keeps_it_in_staging(new_kiln, site):
    source = site / "recipes/toy-op/src/toy.cpp"
    source.write_text(source.read_text().replace("mul(2)", "mul(3)"))
    assert "it gave [0.0, 3.0, 6.0]" in new_kiln("build", "toy-op", "--recipes", site, status=1)["error"]
    assert not list(new_kiln.channel.glob("linux-64/toy-op*"))


@pytest.mark.slow
def test_it_is_cross_built_from_a_bundle(new_kiln, site, tmp_path):
    request = ["toy-op", "--arch", "ppc64le", "--recipes", site]
    new_kiln("fetch", *request, "--export", tmp_path / "bundle.tar")
    shutil.rmtree(new_kiln.channel)
    words = shlex.split(new_kiln("fetch", "--import", tmp_path / "bundle.tar")["command"])
    assert new_kiln(*words[1:], "--offline")["packages"][-1]["status"] == "run under emulation"


def test_only_what_goes_into_a_build_changes_its_build_string(new_kiln, site):
    def builds():
        steps = new_kiln("plan", *PACKAGES, "--recipes", site, "--offline")["steps"]
        return {step["package"]: step["build"] for step in steps}

    def changed_by(file, text):
        nonlocal before
        with (site / file).open("a") as stream:
            stream.write(text)
        earlier, before = before, builds()
        return {name for name in before if before[name] != earlier[name]}

    new_kiln("fetch", *PACKAGES, "--recipes", site)
    before = builds()
    (site / "recipes/deepspeed/package.toml").write_text('[releases."0.14.2"]\nrun = ["tqdm"]\n')
    (site / "patches/deepspeed/series.toml").write_text(
        '[name-the-site]\nfiles.">=0.20" = "name-the-site.patch"\n'
    )
    (site / "recipes/toy-op/smoke.py").write_text("# nothing yet\n")
    assert (
        changed_by("patches/deepspeed/series.toml", '[old]\nfiles."<0.15" = "name-the-site.patch"\n') == set()
    )
    assert changed_by("recipes/toy-op/src/toy.cpp", "// more\n") == {"toy-op"}
    assert changed_by("recipes/toy-op/build.sh", "true\n") == {"toy-op"}
    assert changed_by("patches/deepspeed/name-the-site.patch", "-- \n") == {"deepspeed"}
    (site / "recipes/hjson-py").mkdir()
    assert changed_by("recipes/hjson-py/notes.txt", "The lock file serves another build of it.") == {
        "hjson-py",
        "deepspeed",
    }


def test_a_sites_patch_that_does_not_fit_is_refused_or_noted_before_compiling(new_kiln, site):
    (site / "patches/deepspeed/name-the-site.patch").write_text(
        "Why\n--- a/setup.py\n+++ b/setup.py\n@@ -1 +1 @@\n-x\n+y\n"
    )
    assert "narrow its releases" in new_kiln("build", "--recipes", site, status=2)["error"]
    with (site / "patches/deepspeed/series.toml").open("a") as series:
        series.write("required = false\n")
    assert "name-the-site does not apply" in new_kiln("plan", "--recipes", site)["notes"][-1]


def test_recipes_that_require_each_other_are_refused(new_kiln, site):
    (site / "recipes/deepspeed/package.toml").write_text('[releases.">=0.20"]\nrun = ["toy-op"]\n')
    file = site / "recipes/toy-op/package.toml"
    file.write_text(file.read_text().replace("numpy", "deepspeed"))
    refusal = new_kiln("plan", *PACKAGES, "--recipes", site, status=2)["error"]
    assert refusal == "These recipes require each other: deepspeed, toy-op, deepspeed."


def test_each_batch_job_is_given_the_folder(new_kiln, site, tmp_path):
    config = tmp_path / "kiln.toml"
    config.write_text(
        'recipes = "our site"\n[site.gpu.x86_64]\n[matrix]\npackages = "toy-op"\ncuda = ["12.4"]\n'
    )
    jobs = new_kiln("submit", "--dry-run", "--config", config)["jobs"]
    assert [job["name"].partition("-x86_64")[0] for job in jobs] == ["probe", "toy-op", "gpu-tests"]
    assert all(shlex.quote(f"--recipes={site}") in job["script"] for job in jobs)
