"""Merging source files must not change a program. This one is made of the ways in which it could."""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from torchkiln.catalog import resources

RECIPE = resources.RECIPES / "pytorch"
COMPARE = Path(__file__).parents[2] / "bench/compare_units.py"
SAY = '#include "say.h"\n'
SOURCES = {
    "say.h": "#pragma once\n#include <cstdio>\n"
    'struct RegisterOperators { RegisterOperators(int n) { printf("%d ", n); } };\n',
    "unguarded.h": "struct Twice { int n = 7; };\n",
    "steered.h": "#pragma once\n#ifndef LEVEL\n#define LEVEL 0\n#endif\nstatic const int level = LEVEL;\n",
    # Merged without care, b would call a's better overload, and c would see a's macro.
    "a.cpp": SAY + '#include "steered.h"\n#define LOUD\n'
    "static int pick(int) { return 1; }\nint a() { return pick(0) + level; }\n",
    "b.cpp": SAY + "int pick(long);\nint b() { return pick(0); }\n",
    "c.cpp": SAY + "#ifdef LOUD\nint c() { return -3; }\n#else\nint c() { return 3; }\n#endif\n",
    "d.cpp": '#define LEVEL 4\n#include "steered.h"\nint d() { return level; }\n',
    "e.cpp": '#include "unguarded.h"\nint e() { return Twice().n; }\n',
    "f.cpp": '#include "unguarded.h"\nint f() { return Twice().n + 1; }\n',
    # The second cannot join the first, so the third must not either.
    "first.cpp": SAY + "namespace { RegisterOperators same(10); }\n",
    "second.cpp": SAY + "namespace { RegisterOperators same(20); }\n",
    "third.cpp": SAY + "namespace { RegisterOperators other(30); }\n",
    "main.cpp": SAY + "int a(), b(), c(), d(), e(), f();\nint pick(long) { return 2; }\n"
    'int main() { printf("%d %d %d %d %d %d", a(), b(), c(), d(), e(), f()); }\n',
}
EXPECTED = "10 20 30 1 2 3 4 7 8"


@pytest.fixture
def project(store, toolchains, tmp_path):
    for name, text in SOURCES.items():
        (tmp_path / name).write_text(text)
    files = " ".join(name for name in SOURCES if name.endswith(".cpp"))
    lines = [
        "cmake_minimum_required(VERSION 3.20)",
        "project(Small CXX)",
        f"add_executable(torch_cpu {files})",
    ]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    compilers, build = toolchains(), tmp_path / "build"
    programs = store.install(store.tools("units", "cmake 3.31.*", "ninja", "universal-ctags")) / "bin"
    variables = {"PATH": f"{programs}:{os.environ['PATH']}", "CC": compilers.cc, "CXX": compilers.cxx}
    variables |= {"MAX_JOBS": "1", "TORCH_CUDA_ARCH_LIST": "7.0", "PYTHONDONTWRITEBYTECODE": "1"}
    build.mkdir()

    def run(*command):
        return subprocess.run(command, cwd=build, env=variables, capture_output=True, text=True)

    launcher = f"-DCMAKE_CXX_COMPILER_LAUNCHER={sys.executable};{RECIPE / 'compile_unit.py'}"
    assert run("cmake", "-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", launcher, "..").returncode == 0
    return run


def merge(project, tmp_path, breaks=""):
    (tmp_path / "breaks.txt").write_text(breaks)
    planned = project(sys.executable, RECIPE / "plan_units.py", tmp_path / "breaks.txt")
    assert planned.returncode == 0, planned.stderr
    return project("ninja")


def test_the_merged_program_does_what_the_plain_one_does(project, tmp_path):
    (tmp_path / "build/units.json").write_text("{}")
    assert project("ninja").returncode == 0
    assert project("./torch_cpu").stdout == EXPECTED
    project("ninja", "clean")

    built = merge(project, tmp_path)
    assert project("./torch_cpu").stdout == EXPECTED, built.stdout
    assert "unit cut before f.cpp: error: redefinition of 'struct Twice'" in built.stdout
    units = json.loads((tmp_path / "build/units.json").read_text())
    assert sum(map(bool, units.values())) <= 4 < len(units)


def tidy_sources(second):
    return {
        "lib/tidy.h": "#pragma once\ninline int tidy(int&) { return 2; }",
        "lib/outer.h": '#include "tidy.h"',
        "src/one.cpp": "#include <outer.h>",
        "src/two.cpp": f'#include <cstdio>\n{second}\nint main() {{ int n = 0; printf("%d", tidy(n)); }}',
    }


@pytest.mark.parametrize(
    ("second", "answer", "jobs"),
    [
        ("namespace { int tidy(const int&) { return 1; } }", "1", 2),
        ("static int tidy(long) { return 1; }", "1", 2),
        # It sees that overload in any case.
        ('#include "../lib/tidy.h"\nstatic int tidy(long) { return 1; }', "2", 1),
    ],
)
def test_an_earlier_files_header_does_not_take_over_a_call(project, tmp_path, second, answer, jobs):
    """As ir_emitter.h would take runCleanupPasses from fixup_trace_scope_blocks.cpp, and break tracing."""
    rewrite(project, tmp_path, tidy_sources(second))
    log = merge(project, tmp_path).stdout
    assert project("./torch_cpu").stdout == answer, log
    assert len(re.findall(r"^(compiled|reused|failed) ", log, re.M)) == jobs


def rewrite(project, tmp_path, sources):
    """Another program takes the place of the usual one."""
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    lines = (tmp_path / "CMakeLists.txt").read_text().splitlines()[:-1]
    files = " ".join(name for name in sources if name.endswith(".cpp"))
    lines += ["include_directories(lib)", f"add_executable(torch_cpu {files})"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    assert project("cmake", "..").returncode == 0


def merge_blindly(tmp_path):
    """All files become one unit."""
    table = json.loads((file := tmp_path / "build/units.json").read_text())
    members = [member | {"breaks": False} for own in table.values() for member in own]
    file.write_text(json.dumps(dict.fromkeys(table, ()) | {next(iter(table)): members}))


def compared(project):
    return project(sys.executable, COMPARE, "--host=1")


ROUGH = {
    "lib/rough.h": "#pragma once\nnamespace at { template <class T> T log1p(T) { return 0; } }",
    "lib/half.h": "#pragma once\nstruct Half { operator float() const { return 1; } };",
    "lib/half_math.h": '#include "half.h"\nnamespace std { inline float log1p(Half) { return 0; } }',
    "lib/user.h": "#pragma once\nnamespace at { inline float f() { return log1p(1.0f); } }",
}
PRINT = 'int main() { printf("%.2f", at::f()); }'


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("#include <rough.h>", "namespace at { float f() { return log1p(1.0f); } }"),
        ("#include <rough.h>", "#include <user.h>\n#include <rough.h>"),
        ("#include <rough.h>\n#include <user.h>", "#include <user.h>"),
        (
            "#include <half_math.h>",
            "#include <half.h>\nnamespace at { float f() { return std::log1p(Half()); } }",
        ),
    ],
    ids=["in the file", "in a header that comes first", "in a header of both", "in std"],
)
def test_an_earlier_files_overload_of_a_math_function_is_not_called(project, tmp_path, first, second):
    """As NumericUtils.h would make log1p approximate, and BFloat16-math.h would round it."""
    usual = "#include <math.h>\n#include <cstdio>\n"
    rewrite(project, tmp_path, ROUGH | {"one.cpp": usual + first, "two.cpp": f"{usual}{second}\n{PRINT}"})
    log = merge(project, tmp_path).stdout
    assert project("./torch_cpu").stdout == "0.69", log
    merge_blindly(tmp_path)
    check = compared(project)
    assert (check.returncode, "differs: at::f()" in check.stdout) == (1, True), check.stdout + check.stderr


def test_files_that_see_the_same_overloads_are_merged_unless_that_is_switched_off(project, tmp_path):
    call = "#include <rough.h>\nnamespace at { float %s() { return log1p(1.0f); } }\n"
    rewrite(
        project,
        tmp_path,
        ROUGH | {"one.cpp": call % "e", "two.cpp": f"#include <cstdio>\n{call % 'f'}{PRINT}"},
    )
    assert ": 2 files" in merge(project, tmp_path).stdout
    assert "1 of 1 merged C++ units: 4 functions, 0 differ" in compared(project).stdout
    apart = project("env", "KILN_UNITY_BUILD=0", sys.executable, RECIPE / "plan_units.py", os.devnull)
    assert apart.stdout.startswith("2 C++ and CUDA files in 2 units")


def test_the_comparison_passes_the_merged_program_and_notices_a_private_function_lost(project, tmp_path):
    merge(project, tmp_path)
    assert (check := compared(project)).returncode == 0, check.stdout + check.stderr
    rewrite(project, tmp_path, tidy_sources("namespace { int tidy(const int&) { return 1; } }"))
    merge(project, tmp_path)
    merge_blindly(tmp_path)
    check = compared(project)
    assert check.returncode == 1
    assert "-(anonymous namespace)::tidy(int const&)\n    +tidy(int&)" in check.stdout


@pytest.mark.parametrize(("own", "status"), [("", 1), ('#include "rough.h"\n', 0)])
def test_the_comparison_notices_an_approximate_function_in_gpu_code(toolchains, tmp_path, own, status):
    kernel = "namespace at { namespace { __global__ void NAME(float* x) { *x = log1p(*x); assert(*x); } }\n"
    kernel = f"#include <cassert>\n{kernel}void run_NAME(float* x) {{ NAME<<<1, 1>>>(x); }} }}\n"
    sources = {
        "rough.h": "#pragma once\n"
        "namespace at { template <class T> __device__ T log1p(T x) { return __logf(1 + x); } }",
        "one.cu": '#include "rough.h"\n' + kernel.replace("NAME", "one"),
        "two.cu": own + kernel.replace("NAME", "two"),
    }
    compilers = toolchains(gcc="12", cuda="12.4")
    members = [{"source": name, "macros": [], "breaks": False} for name in ("one.cu", "two.cu")]
    command = f"{compilers.nvcc} -ccbin={compilers.cxx} -arch=sm_70 -x cu -c one.cu -o one.o"
    sources["units.json"] = json.dumps({"one.o": members})
    sources["compile_commands.json"] = json.dumps([{"command": command}])
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    check = subprocess.run([sys.executable, COMPARE], cwd=tmp_path, capture_output=True, text=True)
    assert check.returncode == status, check.stdout + check.stderr
    assert f"1 of 1 merged CUDA units: 2 functions, {status} differ" in check.stdout


@pytest.mark.parametrize(
    ("folder", "units"), [("flash_attn/kernels", 2), ("mem_eff_attention/kernels", 2), ("other/kernels", 1)]
)
def test_the_attention_kernels_are_compiled_apart(project, tmp_path, folder, units):
    (tmp_path / folder).mkdir(parents=True)
    for name in "ab":
        (tmp_path / folder / f"{name}.cpp").write_text(f"int {name}() {{ return 0; }}\n")
    lines = (tmp_path / "CMakeLists.txt").read_text().splitlines()[:-1]
    library = f"add_library(torch_cuda {folder}/a.cpp {folder}/b.cpp)"
    (tmp_path / "CMakeLists.txt").write_text("\n".join([*lines, library]))
    assert project("cmake", "..").returncode == 0
    assert merge(project, tmp_path).returncode == 0
    assert sum(map(bool, json.loads((tmp_path / "build/units.json").read_text()).values())) == units


def test_a_listed_break_saves_the_failed_try_and_a_change_is_rebuilt(project, tmp_path):
    assert "failed" not in merge(project, tmp_path, "f.cpp  # unguarded.h\n").stdout
    (tmp_path / "unguarded.h").write_text("struct Twice { int n = 5; };\n")
    assert project("ninja").returncode == 0
    assert project("./torch_cpu").stdout == EXPECTED.replace("7 8", "5 6")


@pytest.mark.parametrize(("breaks", "alone"), [("f.cpp\nfirst.cpp\n", True), ("f.cpp\n", False)])
def test_what_follows_a_cut_is_a_job_of_its_own_unless_it_registers(project, tmp_path, breaks, alone):
    assert merge(project, tmp_path, breaks).returncode == 0
    assert project("./torch_cpu").stdout == EXPECTED
    units = json.loads((tmp_path / "build/units.json").read_text())
    assert bool(units["CMakeFiles/torch_cpu.dir/f.cpp.o"]) == alone
    assert not units["CMakeFiles/torch_cpu.dir/first.cpp.o"]


def test_the_log_says_which_units_the_compiler_cache_held(project, tmp_path):
    for step in (merge(project, tmp_path, "f.cpp\n"), project("ninja", "clean")):
        assert step.returncode == 0, step.stdout + step.stderr
    (tmp_path / "steered.h").write_text(SOURCES["steered.h"] + f'static const char* here = "{uuid.uuid4()}";')
    log = project("ninja").stdout
    said = re.findall(r"^(compiled|reused) \S+\.unit-(\w+)-", log, re.M)
    assert {unit for word, unit in said if word == "compiled"} == {"a", "d"}, log
    assert {unit for word, unit in said if word == "reused"} >= {"b", "f"}, log


def test_a_unit_is_cut_as_often_as_it_needs(project, tmp_path):
    """Each file clashes with all the others, in a macro that the first one brings in."""
    (tmp_path / "make.h").write_text("#pragma once\n#define MAKE(name) struct name##_type {};\n")
    (tmp_path / "unguarded.h").write_text('#include "make.h"\nMAKE(twice)\n')
    names = [f"a_file_with_a_long_name_{number:02}.cpp" for number in range(12)]
    for name in names:
        (tmp_path / name).write_text('#include "unguarded.h"\n')
    with (tmp_path / "CMakeLists.txt").open("a") as lists:
        lists.write(f"\nadd_library(clashing {' '.join(names)})")
    (tmp_path / "e.cpp").write_text("int e() { return 7; }\n")
    (tmp_path / "f.cpp").write_text("int f() { return 8; }\n")
    assert project("cmake", "..").returncode == 0
    built = merge(project, tmp_path)
    assert built.returncode == 0, built.stdout
    assert built.stdout.count("unit cut before") == len(names) - 1


def test_a_compiler_may_end_before_the_launcher_waits_for_it(project, tmp_path):
    assert merge(project, tmp_path).returncode == 0
    late = f"""
import os, runpy, subprocess
start = subprocess.Popen.__init__
def start_and_pause(self, *args, **options):
    start(self, *args, **options)
    os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
subprocess.Popen.__init__ = start_and_pause
runpy.run_path({str(RECIPE / "compile_unit.py")!r}, run_name="__main__")
"""
    command = project("ninja", "-t", "commands", "CMakeFiles/torch_cpu.dir/d.cpp.o").stdout.split()
    done = project(sys.executable, "-c", late, *command[2:])
    assert done.returncode == 0, done.stderr


def test_a_real_error_still_fails_the_build(project, tmp_path):
    (tmp_path / "c.cpp").write_text("int c() { return nothing; }\n")
    built = merge(project, tmp_path)
    assert built.returncode
    assert "c.cpp:1:18: error: 'nothing' was not declared" in built.stdout


def test_the_feature_check_names_what_configuring_dropped(project, tmp_path):
    config = tmp_path / "aten/src/ATen/Config.h"
    config.parent.mkdir(parents=True)
    config.write_text("#define AT_BUILD_WITH_BLAS() 1\n#define AT_BUILD_WITH_LAPACK() 0\n")
    project("cmake", "-DCMAKE_CXX_FLAGS=-fopenmp -D_GLIBCXX_USE_CXX11_ABI=0", "..")
    checked = project(sys.executable, RECIPE / "check_features.py", "cuda", "vsx")
    assert checked.returncode
    off = {
        name for name in ("abi", "blas", "lapack", "openmp", "cuda", "vsx") if f" {name} (" in checked.stderr
    }
    assert off == {"abi", "lapack", "cuda", "vsx"}
