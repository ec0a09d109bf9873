"""The benchmark reads a cold build's cost from logs."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def cold(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")

    def costs(seconds, *runs):
        logs = [tmp_path / f"{index}.log" for index in range(len(runs))]
        for log, run in zip(logs, runs, strict=True):
            line = "{} {}.unit-{}.cpp.o: 1 files, {} CPU seconds, 9 MiB\n"
            log.write_text("".join(line.format(*unit.split()) for unit in run))
        units = importlib.import_module("pytorch_build").cold_units(logs, [], seconds)
        return {unit.output: unit.seconds for unit in units}

    return costs


def test_a_resumed_build_costs_what_its_units_first_did(cold):
    killed, resumed = ["compiled a.o a 30"], ["reused a.o a 0.1", "compiled b.o b 20"]
    assert cold(20, killed, resumed, []) == {"a.o": 30, "b.o": 20}


def test_a_unit_that_another_target_compiled_costs_the_same(cold):
    run = ["compiled vsx.o k 50", "compiled plain.o k 40", "compiled full.o a 5", "reused lite.o a 0.0"]
    assert cold(95, run) == {"vsx.o": 50, "plain.o": 40, "full.o": 5, "lite.o": 5}


@pytest.mark.parametrize("run", [["compiled a.o a 7"], ["reused a.o a 0.1", "compiled b.o b 20"]])
def test_logs_that_lack_a_unit_give_no_figure(cold, run):
    with pytest.raises(SystemExit, match="do not show each unit"):
        cold(20, run)
