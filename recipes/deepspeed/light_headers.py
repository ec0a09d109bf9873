"""Spare an op the part of PyTorch's headers that it does not use.

The stand-ins only leave declarations out, and never part of a function's overloads. So a file either means
the same, or fails and is compiled again with PyTorch's own headers.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

# ATen.h and torch/types.h bring these in for code that registers or implements operators.
_EMPTY = ("ATen/NativeFunctions.h", "ATen/core/dispatch/Dispatcher.h", "torch/library.h")
_NAME = re.compile(rb"\b(?:at|torch)::(\w+)")
_OPERATOR = re.compile(rb"#include <ATen/ops/(\w+)\.h>\n")
# With the macro, PyTorch's headers include each operator that they use themselves.
_FOR_BOTH = "-DAT_PER_OPERATOR_HEADERS"
# GCC then collects no garbage below twice this many KiB, which most ops never reach.
_FOR_GCC = "--param=ggc-min-heapsize=524288"
_OPTIONS = {"cxx": f"-Wfatal-errors {_FOR_GCC}", "nvcc": f"-Xcompiler {_FOR_GCC}"}


def named_operators_only(header: bytes, sources: Iterable[bytes]) -> bytes:
    """ATen/Functions.h without the operators that nothing names. add.h has add_ and add_out too."""
    names = {name for text in (header, *sources) for name in _NAME.findall(text)}
    return _OPERATOR.sub(
        lambda line: line[0] if any(name.startswith(line[1]) for name in names) else b"", header
    )


def write_light_headers(folder: Path, torch_headers: Path, sources: Path) -> None:
    # In older releases, TensorIndexing.h calls an operator that it does not include.
    files = [torch_headers / "ATen/TensorIndexing.h", *sources.rglob("*")]
    texts = (file.read_bytes() for file in files if file.is_file())
    headers = {
        **dict.fromkeys(_EMPTY, b""),
        "ATen/Functions.h": named_operators_only((torch_headers / "ATen/Functions.h").read_bytes(), texts),
        "torch/extension.h": Path(__file__).with_name("light_extension.h").read_bytes(),
    }
    for name, text in headers.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)


def try_light_headers(ninja_file: Path, folder: Path) -> None:
    """Have each file compiled with the headers in `folder`, and again with PyTorch's own if it needs more."""
    first = shlex.quote(f"-I{folder}").replace("$", "$$")

    def both(command: re.Match[str]) -> str:
        compiler, words = command.groups()
        light = f"${compiler} {first} {_FOR_BOTH} {_OPTIONS[compiler]} {words} 2>/dev/null"
        return f"command = {light} || {{ echo needs all of the headers: $in; ${compiler} {words}; }}"

    pattern = r"command = \$(cxx|nvcc) (.*-c \$in -o \$out \$\w*post_cflags)"
    ninja_file.write_text(re.sub(pattern, both, ninja_file.read_text()))
