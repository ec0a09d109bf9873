"""One cache for several users, on the file systems that clusters have, with runs that get killed."""

import dataclasses
import functools
import http.server
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from torchkiln.store.cache import Cache

GROUP = 61000
HEADER = "include/python3.11/Python.h"


@pytest.fixture(scope="module")
def bundle(kiln, tmp_path_factory):
    """The probe's inputs, so that a new cache is filled without a download."""
    file = tmp_path_factory.mktemp("bundle") / "inputs.tar"
    kiln("fetch", "probe", "--export", file)
    return file


@pytest.fixture(scope="module")
def probe(kiln):
    """The arguments that choose the default probe, once it is built, among all in the session's channel."""
    cell = kiln("build", "probe")["cell"]
    options = (f"--{key}={cell[key]}" for key in ("arch", "cpu", "gcc", "python"))
    return ["probe", "--cuda=none", f"--torch-version={cell['torch']}", *options]


@pytest.fixture
def open_folder():
    """One that every user can enter, which pytest's own are not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def like_nfs(tmp_path):
    """A mount that keeps a deleted file under another name while it is open."""
    real, mount = tmp_path / "real", tmp_path / "mount"
    real.mkdir()
    mount.mkdir()
    if not shutil.which("bindfs") or subprocess.run(["bindfs", "--no-allow-other", real, mount]).returncode:
        pytest.skip("this user cannot mount a folder with bindfs")
    yield mount
    subprocess.run(["fusermount", "-uz", mount], check=True)


def test_an_edit_in_an_environment_stays_there(kiln, probe, tmp_path):
    kiln("env", tmp_path / "mine", *probe)
    assert {file.stat().st_nlink for file in (tmp_path / "mine").rglob("*") if file.is_file()} == {1}
    with (tmp_path / "mine" / HEADER).open("a") as header:
        header.write("#error edited\n")
    kiln("env", tmp_path / "yours", *probe)
    assert "edited" not in (tmp_path / "yours" / HEADER).read_text()


def test_a_scratch_environment_links_to_the_files_that_the_cache_has_unpacked(store):
    locked = store.solve(["libzlib"], store.tool_platform)
    [digest] = (package.entry["sha256"] for package in locked if package.name == "libzlib")
    library = store.cache.root / "unpacked" / digest / "lib/libz.so.1"
    with store.cache.scratch() as scratch:
        for name in ("first", "second"):
            store.make_environment(scratch / name, ["libzlib"], store.tool_platform, locked)
        assert [file.samefile(library) for file in scratch.glob("*/lib/libz.so.1")] == [True, True]


def test_a_group_shares_a_cache_and_others_read_it(new_kiln, bundle, open_folder):
    if os.geteuid() != 0:
        pytest.skip("it takes root to act as other users")
    kiln = dataclasses.replace(new_kiln, cache=open_folder / "cache", channel=open_folder / "channel")
    for folder, mode in {kiln.cache: 0o2775, kiln.channel: 0o2775, open_folder / "home": 0o1777}.items():
        folder.mkdir()
        os.chown(folder, 0, GROUP)
        folder.chmod(mode)

    def run(user, group, *arguments):
        identity = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        # They may read anything, since this Python may lie in root's home.
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        variables = {**os.environ, **dict.fromkeys(["HOME", "TMPDIR"], str(open_folder / "home"))}
        command = [*identity, *reading, *kiln.command(*arguments)]
        done = subprocess.run(command, env=variables, cwd=open_folder, umask=0o077, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    (readable := open_folder / "inputs.tar").hardlink_to(bundle)
    run(61001, GROUP, "fetch", "--import", readable)
    run(61001, GROUP, "build", "probe", "--offline")
    run(61002, GROUP, "build", "probe", "--offline", "--cpu", "v3")
    shared = [*kiln.cache.glob("downloads/*/*"), *kiln.cache.glob(f"unpacked/*/{HEADER}")]
    assert shared and all(file.stat().st_mode & 0o004 for file in shared)
    run(61003, 61003, "env", open_folder / "home/env", "--cpu", "v2", "--offline")
    subprocess.run([open_folder / "home/env/bin/python", "-c", "import kiln_probe"], check=True)


def test_a_first_plan_and_build_on_a_mount_like_nfs(new_kiln, bundle, like_nfs):
    kiln = dataclasses.replace(new_kiln, cache=like_nfs / "cache", channel=like_nfs / "channel")
    assert kiln("plan", "probe")["steps"][-1]["action"] == "build"
    kiln("fetch", "--import", bundle)
    assert kiln("build", "probe", "--offline")["packages"][-1]["published"]
    assert not list((kiln.cache / "tmp").iterdir())
    # rattler would leave these in a package cache that it shared. Its flock reaches only one node of GPFS.
    assert not [file for file in kiln.cache.glob("*/*.lock") if file.parent.name not in ("locks", "repodata")]

    header = next(kiln.cache.glob(f"unpacked/*/{HEADER}"))
    header.write_text("#error edited in the cache\n")
    kiln("env", like_nfs / "env", "--offline")
    assert "edited" not in (like_nfs / "env" / HEADER).read_text()


def test_a_mirrors_token_is_not_stored(new_kiln, tmp_path):
    for subdir in ("noarch", "linux-64"):
        (folder := tmp_path / "www/t/s3cr.et/forge" / subdir).mkdir(parents=True)
        (folder / "repodata.json").write_text('{"packages": {}, "packages.conda": {}}')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    kiln = dataclasses.replace(new_kiln, cache=tmp_path / "cache")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirror = f"conda=http://127.0.0.1:{server.server_port}/t/s3cr.et/forge"
        done = subprocess.run(kiln.command("plan", "probe", "--mirror", mirror), capture_output=True)
        server.shutdown()
    assert b"The conda mirror has no Python" in done.stderr
    stored = [file.read_bytes() for file in kiln.cache.rglob("*") if file.is_file()]
    assert stored and not [text for text in (*stored, done.stderr) if b"s3cr" in text]


def test_sigterm_during_an_install_is_an_interrupt_and_leaves_nothing(kiln, probe, tmp_path):
    run = subprocess.Popen(kiln.command("env", tmp_path / "env", *probe), stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "env/lib").exists():
        assert run.poll() is None
        time.sleep(0.005)
    run.send_signal(signal.SIGTERM)
    assert "Interrupted" in run.communicate()[1]
    assert run.returncode == 130
    assert not (tmp_path / "env").exists()
    assert not list(kiln.cache.glob(f"tmp/*-{run.pid}-*"))


def test_the_next_run_clears_the_scratch_folder_of_a_killed_one_and_no_other(tmp_path):
    script = (
        "import pathlib, sys; from torchkiln.store.cache import Cache\n"
        "with Cache(pathlib.Path(sys.argv[1])).scratch() as folder: print(folder, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    killed, running = (subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) for _ in range(2))
    folders = [Path(run.stdout.readline().strip()) for run in (killed, running)]
    killed.kill()
    killed.communicate()
    with Cache(tmp_path).scratch():
        assert [folder.exists() for folder in folders] == [False, True]
    running.communicate("\n")
