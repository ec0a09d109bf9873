"""DeepSpeed for ppc64le, built and tested where there is no network but loopback."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from outcomes import published, with_status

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
    deepspeed = published(first, "deepspeed")
    assert deepspeed["smoke_mode"] == "run under emulation"
    passed = with_status(deepspeed["smoke"])
    assert {"deepspeed.zero2_offload", "deepspeed.zero2_cpu"} <= passed.keys()
    assert "; vsx: AdamW" in passed["deepspeed.cpu_adam"]
    logs = map(Path.read_text, sorted(kiln.cache.glob("logs/*-deepspeed-ppc64le*.log"), reverse=True))
    log = next(text for text in logs if Path(deepspeed["file"]).name in text)
    # The log has the command, which holds the same words after an "echo".
    assert log.count("needs all of the headers") == log.count("echo needs all of the headers") > 0

    second = offline("build", *REQUEST, "--offline")
    assert {(step["action"], step["origin"]) for step in second["steps"]} == {("reuse", "channel")}
    assert second["packages"] == first["packages"]
