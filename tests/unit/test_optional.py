import json
import sys

import pytest

from torchkiln.cli.main import run
from torchkiln.optional.rewrite import rewrite

WORKING = "class Writer:\n    def add(self, value):\n        return value\nwriter = Writer\nname = 'real'\n"
FORMS = [
    "import logger\nused = logger.Writer",
    "import logger as log  # a comment\nused = log.Writer",
    "import os, logger, sys as system\nused = os and system and logger.Writer",
    "import logger.sub\nused = logger.sub.Writer",
    "import logger.sub as sub\nused = sub.Writer",
    "from logger import Writer as used",
    "from logger.sub import (\n    Writer,  # one\n    name,\n)\nused = Writer",
    "one = 1; from logger import Writer; used = Writer",
    "if True: from logger import Writer as used",
    "def load():\n\tfrom logger import Writer\n\treturn Writer\nused = load()",
    "class Holder:\n  from logger import Writer\nused = Holder.Writer",
    '"""Doc."""\nfrom __future__ import annotations\nimport logger\nfrom logger import Writer as used',
    "try:\n    import logger\nexcept ModuleNotFoundError:\n    pass\nused = logger.Writer",
    "try: import logger\nexcept ImportError: raise SystemExit('install it')\nused = logger.Writer",
]


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Rewrites a program and runs it, where the package `logger` has the given code, or is missing."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "_unusable_optional_modules", set(), raising=False)

    def execute(program, logger):
        if logger:
            (tmp_path / "logger").mkdir()
            for name in ("__init__", "sub"):
                (tmp_path / f"logger/{name}.py").write_text(logger)
        result = rewrite(program.encode(), ["logger"]).source
        assert rewrite(result, ["logger"]).source == result
        exec(compile(result, "program.py", "exec"), names := {})
        return names

    yield execute
    for name in ("logger", "logger.sub"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("program", FORMS)
def test_a_working_module_behaves_as_before(execute, capsys, program):
    assert execute(program, WORKING)["used"]().add(7) == 7
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("program", FORMS)
@pytest.mark.parametrize(
    ("logger", "cause"), [(None, "ModuleNotFoundError"), ("raise TypeError('a\\nb')", "TypeError: a")]
)
def test_a_missing_or_broken_module_gives_one_warning(execute, capsys, program, logger, cause):
    assert not execute(program, logger)["used"]("folder").add(7)
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith(f"warning: going on without logger ({cause}")


def test_the_trees_own_fallback_serves_a_broken_module_too(execute):
    program = "try:\n    import logger\n    found = True\nexcept ModuleNotFoundError:\n    found = False\n"
    assert execute(program, "raise TypeError")["found"] is False


def test_the_stand_in_serves_wherever_a_logger_is_used(execute):
    program = """
import typing, logger
from logger import Writer
class Mine(Writer):
    def __init__(self, value):
        super().__init__(folder="x")
        self.value = value
@logger.traced(level=1)
@logger.traced
def step(writer: typing.Optional[Writer]) -> int:
    return 5
with logger.init(project="p") as session:
    session.config["rate"] = logger.config.size = 1
    seen = list(session.history)
try:
    1 / 0
except logger.errors.UsageError:
    caught = "wrong"
except ZeroDivisionError:
    caught = "right"
mine = Mine(3)
mine.add_scalar("loss", 1)
result = mine.value, step(None), seen, caught, isinstance(3, Writer), bool(logger.run)
"""
    assert execute(program, None)["result"] == (3, 5, [], "right", False, False)


@pytest.mark.parametrize(
    "source",
    [
        b"import loggers, my.logger\n",
        b"from . import logger\n",
        b"from .logger import x\n",
        b"# import logger\n",
    ],
)
def test_other_imports_are_left_alone(source):
    assert rewrite(source, ["logger"]).source == source


@pytest.mark.parametrize(
    "start", [b"\xef\xbb\xbf# caf\xc3\xa9\r\n", b"#!/bin/python\r\n# coding: latin-1\r\n# caf\xe9\r\n"]
)
def test_encoding_line_ends_and_layout_are_kept(start):
    before, after = start + b"x  =  [1 ,\r\n 2]\r\n", b"def f( a ):\r\n  return a # end"
    result = rewrite(before + b"import logger  # why\r\n" + after, ["logger"]).source
    assert result.startswith(before)
    assert result.endswith(after)
    assert b"\r\n  import logger  # why\r\n" in result
    assert result.count(b"\n") == result.count(b"\r\n")


@pytest.mark.parametrize(
    "source", [b"from logger import *\n", b"x = importlib.import_module('logger.sub')\n"]
)
def test_what_cannot_be_made_safe_is_noted(source):
    assert len(rewrite(source, ["logger"]).notes) == 1


def test_the_command_changes_a_tree_once_and_skips_environments(tmp_path, capsys):
    for name in ("train.py", "venv/lib.py", "venv/pyvenv.cfg", ".git/hook.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("import wandb\n")
    (tmp_path / "train.py").chmod(0o755)
    for changed in (["train.py"], []):
        assert run(["patch", "--optional", "tensorboardX, WandB", str(tmp_path), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["changed"] == changed
    assert (tmp_path / "train.py").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize(
    "bad", [b"print 'wandb'\n", b"# wandb \xff\n", b"wandb\n" * 400_000], ids=["syntax", "bytes", "size"]
)
def test_a_file_that_cannot_be_read_is_named_and_nothing_changes(tmp_path, capsys, bad):
    (tmp_path / "a.py").write_text("import wandb\n")
    (tmp_path / "b.py").write_bytes(bad)
    assert run(["patch", "--optional", "wandb", str(tmp_path)]) == 2
    assert "b.py" in capsys.readouterr().err
    assert (tmp_path / "a.py").read_text() == "import wandb\n"
