"""Spare an op the part of PyTorch's headers that it does not use."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

LIGHT_HEADERS = Path(__file__).resolve().with_name("light")


def try_light_headers(ninja_file: Path) -> None:
    """Have each C++ file compiled with LIGHT_HEADERS, and again with PyTorch's own if it needs more."""
    folder = shlex.quote(f"-I{LIGHT_HEADERS}").replace("$", "$$")

    def both(command: re.Match[str]) -> str:
        light = f"$cxx {folder} -Wfatal-errors {command[1]} 2>/dev/null"
        return f"command = {light} || {{ echo needs all of torch/extension.h: $in; $cxx {command[1]}; }}"

    ninja_file.write_text(
        re.sub(r"command = \$cxx (.*\$in -o \$out \$post_cflags)", both, ninja_file.read_text())
    )
