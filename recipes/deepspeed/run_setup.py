"""Run DeepSpeed's setup.py, with all its ops compiled in one ninja graph.

Left alone, setuptools builds one op at a time, with the compiler flags that the target's Python was
built with. Here PyTorch still writes each op's compile commands, but the flags come only from the
environment, and one ninja runs them all. This runs on the target's Python, from 3.9 on.
"""

from __future__ import annotations

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import setuptools
import simd_levels
from bf16_kernels import keep_bf16
from cell_torch import require_torchs_standard
from choose_ops import choose_ops
from light_headers import try_light_headers, write_light_headers
from torch.utils import cpp_extension

# Files that define a name which another file of their op defines too.
UNMERGEABLE = ("csrc/compile/z2", "csrc/compile/z3", "csrc/cpu/comm/shm.cpp", "csrc/gds/")
# CUDA files that each include PyTorch's headers, and share no name.
MERGEABLE_CUDA = re.compile(r"csrc/transformer/\w+\.cu")
# Constants that two of async_io's files each have for themselves.
PRIVATE_NAMES = ("c_block_size", "c_io_queue_depth", "c_library_name")
# The source archive holds these folders twice, where git has links. The wheel gets the second.
COPIES = {"op_builder": "ops/op_builder", "csrc": "ops/csrc", "accelerator": "accelerator"}
CPU_OPTIMIZERS = ("cpu_adam_op", "cpu_adagrad_op", "cpu_lion_op")


def flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def escape(text: str) -> str:
    """Quote a path for a ninja file."""
    return text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def includes(sources: list[str], folder: Path) -> str:
    lines = []
    for number, source in enumerate(sources):
        names = PRIVATE_NAMES if source.startswith("csrc/aio/") else ()
        lines += [f"#undef {name}\n#define {name} {name}_{number}\n" for name in names]
        lines.append(f'#include "{os.path.relpath(source, folder)}"\n')
    return "".join(lines)


def merged_sources(extension: Any, name: str, folder: Path) -> list[str]:
    """Replace files by one in `folder` that includes them: PyTorch's headers are most of their cost."""
    sources = list(extension.sources)
    cpp = [source for source in sources if source.endswith(".cpp") and not source.startswith(UNMERGEABLE)]
    cuda = [source for source in sources if MERGEABLE_CUDA.fullmatch(source)]
    units = {f"{name}_kernels.cu": (cuda, includes(cuda, folder))} if cuda else {}
    if name in CPU_OPTIMIZERS and (arch := platform.machine()) in simd_levels.LEVELS:
        own = f"__{os.environ['DS_TARGET_SIMD']}__"
        files, places = list(map(Path, cpp)), list(map(Path, extension.include_dirs))
        units[f"{name}.cpp"] = (
            cpp,
            simd_levels.with_levels(arch, own, files, places, folder / f"{name}.cpp"),
        )
    # Beside a .cu file of its name, even a single one is replaced: both would make the same object file.
    elif len(cpp) > 1 or any(source.replace(".cpp", ".cu") in sources for source in cpp):
        units[f"{name}.cpp"] = (cpp, includes(cpp, folder))
    for unit, (members, text) in units.items():
        (folder / unit).write_text(text)
        sources = [os.path.relpath(folder / unit), *(source for source in sources if source not in members)]
    return sources


def link_flags(extension: Any) -> list[str]:
    return [
        *flags("LDFLAGS"),
        *(f"-L{folder}" for folder in extension.library_dirs),
        *(f"-l{library}" for library in extension.libraries),
        *extension.extra_link_args,
        # Upstream counts on PyTorch having loaded cuBLAS and an OpenMP runtime.
        *(["-Wl,--as-needed", "-lcublas"] if "cudart" in extension.libraries else []),
        # The builders of several releases lose async_io's library in a build without CUDA.
        *(["-laio"] if any(source.startswith("csrc/aio/") for source in extension.sources) else []),
        *(["-fopenmp"] if "-fopenmp" in extension.extra_compile_args["cxx"] else []),
    ]


class BuildOps(cpp_extension.BuildExtension):  # type: ignore[misc]
    """Collects each op's build steps, then runs them together."""

    def build_extensions(self) -> None:
        if not self.use_ninja:
            sys.exit("error: ninja is not on PATH")
        self.compiler.set_executable("compiler_so", [os.environ["CXX"], *flags("CXXFLAGS"), "-fPIC"])
        self.graph = ["rule link", f"  command = {os.environ['CXX']} -shared $in -o $out $flags"]
        self.light_headers = Path(self.build_temp, "light").resolve()
        write_light_headers(self.light_headers, Path(cpp_extension.include_paths()[0]), Path("csrc"))
        super().build_extensions()
        Path(self.build_temp, "build.ninja").write_text("\n".join(self.graph) + "\n")
        if subprocess.call(["ninja", "-v", "-j", os.environ["MAX_JOBS"]], cwd=self.build_temp):
            sys.exit("error: a DeepSpeed op failed to build")

    def build_extension(self, extension: Any) -> None:
        name = extension.name.rpartition(".")[2]
        folder = Path(self.build_temp, name).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        options = extension.extra_compile_args
        for compiler in ("cxx", "nvcc"):
            options[compiler] = list(filter(None, options.get(compiler, [])))
        keep_bf16(extension.sources, options)
        with mock.patch.object(cpp_extension, "_run_ninja_build"):  # Write the op's ninja file only.
            objects = self.compiler.compile(
                merged_sources(extension, name, folder.parent),
                output_dir=str(folder),
                macros=extension.define_macros,
                include_dirs=[str(Path(path).absolute()) for path in extension.include_dirs],
                extra_postargs=options,
            )
        try_light_headers(folder / "build.ninja", self.light_headers)
        module = str(Path(self.get_ext_fullpath(extension.name)).resolve())
        self.graph += [
            f"subninja {escape(str(folder / 'build.ninja'))}",
            f"build {escape(module)}: link {' '.join(map(escape, objects))}",
            f"  flags = {shlex.join(link_flags(extension)).replace('$', '$$')}",
        ]


def prepare_tree() -> None:
    """Give the wheel the patched copies, and async_io's headers the guards that one unit needs."""
    for shared, packaged in COPIES.items():
        if (copy := Path("deepspeed", packaged)).is_dir() and not copy.is_symlink():
            shutil.copytree(shared, copy, dirs_exist_ok=True)
    for header in Path("csrc/aio").rglob("*.h"):
        if b"#pragma once" not in (text := header.read_bytes()):
            header.write_bytes(text + b"\n#pragma once\n")


def main() -> None:
    upstream_setup = setuptools.setup

    def setup(**arguments: Any) -> None:
        upstream_setup(**{**arguments, "cmdclass": {"build_ext": BuildOps}})

    # setup.py imports the unbuilt package if it can, so what else is installed would steer the build.
    sys.modules["deepspeed"] = None  # type: ignore[assignment]
    sys.path[0] = str(Path.cwd())
    # Upstream's source folders draw 1,800 lines of this warning, and are packaged all the same.
    warnings.filterwarnings("ignore", message=r"(?s).*Package would be ignored")
    require_torchs_standard()
    prepare_tree()
    choose_ops()
    with mock.patch.object(setuptools, "setup", setup):
        runpy.run_path("setup.py", run_name="__main__")


if __name__ == "__main__":
    main()
