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


NINJA = """\
build also.h a$ b.h: GENERATE source.py
build first.o: CXX first.c
build second.o: CXX second.c || also.h
build third.o: CXX third.c || a$ b.h
build unused.o: CXX unused.c
build lib.so: LINK first.o second.o | third.o
build install: phony lib.so
"""


@pytest.mark.parametrize(("cores", "seconds"), [(1, 2 + 5 + 10 + 20 + 1), (2, 5 + 20 + 1), (3, 2 + 20 + 1)])
def test_a_simulated_build_waits_for_inputs_and_for_free_cores(monkeypatch, tmp_path, cores, seconds):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    (tmp_path / "build.ninja").write_text(NINJA)
    logged = {"also.h": 2, "a b.h": 2, "first.o": 5, "second.o": 0, "unused.o": 99, "lib.so": 1}
    lines = [f"500\t{500 + 1000 * cost}\t0\t{step}\thash" for step, cost in logged.items()]
    (tmp_path / ".ninja_log").write_text("\n".join(["# ninja log v7", *lines]))
    graph = importlib.import_module("many_cores").Graph(tmp_path, "install")
    outcome = graph.run({"second.o": 10, "third.o": 20}, cores)
    assert outcome.seconds == sum(cost for _, cost in outcome.chain) == seconds


@pytest.mark.parametrize(("linking", "verdict"), [(10, "130 s against 210 s"), (90, "skipped")])
def test_steps_that_took_longer_than_their_build_give_no_wait(
    monkeypatch, tmp_path, capsys, linking, verdict
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    bench = importlib.import_module("pytorch_build")
    monkeypatch.setattr(bench, "plan_units", lambda _: bench.Cost(20, 0))
    (build := tmp_path / "out/bld/pytorch/work/build").mkdir(parents=True)
    (build / "build.ninja").write_text(NINJA)
    (build / ".ninja_log").write_text(f"# ninja log v7\n0\t{1000 * linking}\t0\tlib.so\thash")
    units = [bench.Unit(False, "first.o", "first", 2, 30, 9)]
    bench.WITH_CUDA.report_wait(tmp_path, units, {"first.o": 130}, shared=100)
    assert verdict in capsys.readouterr().out


@pytest.mark.parametrize(("values", "same"), [("", True), (" = {0, 1}", False)])
def test_a_numbered_constant_of_a_kernel_stands_for_its_contents(monkeypatch, values, same):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    ptx = ".global .align 8 .b8 _Z1fv${0}[8]{1};\n.entry _Z1fv()\n{{\nmov.u64 %rd1, _Z1fv${0};\n}}\n"
    read = importlib.import_module("compare_units").device_functions
    [merged], [apart] = read(ptx.format(254, "")), read(ptx.format(443, values))
    assert (merged == apart) == same
