import socket
import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_subprocess_or_network(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail(f"a unit test may start no process and open no connection: {arguments[1:]}")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
