"""The stand-ins for PyTorch's headers, with a real compiler and ninja on a made-up PyTorch."""

import runpy
import subprocess

import pytest

from torchkiln.catalog import resources

SCRIPT = runpy.run_path(resources.RECIPES / "deepspeed/light_headers.py")
HEADERS = {
    "ATen/ops/add.h": "namespace at { void add(Tensor); void add_out(Tensor); }\n",
    "ATen/ops/cat.h": "namespace at { void cat(Tensor); }\n",
    "ATen/ops/var.h": "namespace at { char var(Tensor, bool); long var(Tensor, long, long); }\n",
    "ATen/Functions.h": """\
namespace at { struct Tensor {}; }
#include <ATen/ops/add.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/var.h>
namespace at { inline long var(Tensor self, int dim) { return at::var(self, dim, 1); } }
""",
    "torch/library.h": "#define TORCH_LIBRARY(name, m) void name(int m)\n",
    "torch/types.h": "#include <ATen/Functions.h>\n#include <torch/library.h>\n",
    "torch/version.h": "",
    "torch/csrc/utils/pybind.h": "",
    "torch/extension.h": '#include <torch/types.h>\nstruct Linear {};\nconst char* whole = "whole header";\n',
}
RULES = """\
rule compile
  command = $cxx -MMD -MF $out.d $cflags -c $in -o $out $post_cflags
build op.o: compile csrc/op.cpp
"""


@pytest.fixture
def compile_op(store, toolchains, tmp_path):
    ninja = store.install(store.tools("ninja", "ninja")) / "bin/ninja"

    def compile_op(code):
        files = {**HEADERS, "csrc/op.cpp": f"#include <torch/extension.h>\n{code}\n"}
        files["build.ninja"] = f"cxx = {toolchains().cxx}\ncflags = -I.\n{RULES}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        SCRIPT["write_light_headers"](tmp_path / "light $", tmp_path, tmp_path / "csrc")
        SCRIPT["try_light_headers"](tmp_path / "build.ninja", tmp_path / "light $")
        return subprocess.run([ninja], cwd=tmp_path, capture_output=True, text=True)

    return compile_op


@pytest.mark.parametrize(
    ("code", "whole"),
    [
        ("at::Tensor value;", False),
        ("void step(at::Tensor x) { at::add_out(x); }", False),
        # Without the overload that Functions.h adds, this would compile too, and mean something else.
        ('static_assert(sizeof(var(at::Tensor(), 0)) == sizeof(long), "");', False),
        ("void step(at::Tensor x) { cat(x); }", True),
        ("TORCH_LIBRARY(ops, m) {}", True),
        ("Linear layer;", True),
    ],
)
def test_an_op_gets_the_whole_header_only_if_it_needs_it(compile_op, tmp_path, code, whole):
    done = compile_op(code)
    assert (done.returncode, "error:" in done.stdout) == (0, False)
    assert (b"whole header" in (tmp_path / "op.o").read_bytes()) == whole


def test_a_real_error_is_the_only_one_shown(compile_op):
    done = compile_op("Linear layer; Misspelt value;")
    (error,) = (line for line in done.stdout.splitlines() if "error:" in line)
    assert done.returncode and "Misspelt" in error
