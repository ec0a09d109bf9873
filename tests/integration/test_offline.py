"""DeepSpeed for ppc64le, built and tested where there is no network but loopback."""

import json
import shutil
import subprocess

import pytest

REQUEST = ("deepspeed", "--arch", "ppc64le", "--ops", "cpu_adam")
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture
def offline(kiln):
    if not shutil.which("unshare"):
        pytest.skip("no network namespace: unshare is not installed")
    trial = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace: {trial.stderr.strip()}")

    def run(*arguments):
        command = [*ISOLATED, *kiln.command(*arguments, "--json")]
        done = subprocess.run(command, capture_output=True, text=True)
        return json.loads(done.stdout or pytest.fail(done.stderr))

    return run


def test_deepspeed_for_ppc64le_builds_and_trains_without_a_network(kiln, offline):
    kiln("fetch", *REQUEST)
    assert "Cannot read the index" in offline("plan", "probe", "--refresh")["error"]

    first = offline("build", *REQUEST, "--offline")
    assert first.get("error") is None
    deepspeed = first["packages"][-1]
    assert (deepspeed["package"], deepspeed["published"]) == ("deepspeed", True)
    assert deepspeed["smoke_mode"] == "run under emulation"
    statuses = {check["name"]: check["status"] for check in deepspeed["smoke"]}
    for name in ("cpu_adam", "zero2_offload", "zero2_cpu"):
        assert statuses[f"deepspeed.{name}"] == "passed"
    assert "; vsx: AdamW" in next(row["detail"] for row in deepspeed["smoke"] if "cpu_adam" in row["name"])
    log = max(kiln.cache.glob("logs/*-deepspeed-ppc64le*.log")).read_text()
    # The log has the command, which holds the same words after an "echo".
    assert log.count("needs all of the headers") == log.count("echo needs all of the headers") > 0

    second = offline("build", *REQUEST, "--offline")
    assert {(step["action"], step["origin"]) for step in second["steps"]} == {("reuse", "channel")}
    assert second["packages"] == first["packages"]
