"""A typed view of data/audit.toml."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torchkiln.resources import table
from torchkiln.rules import Row


class Elf(Row):
    bits: int
    little_endian: bool
    device_machines: tuple[str, ...]


class Libraries(Row):
    glibc: tuple[str, ...]
    driver: tuple[str, ...]
    manylinux: tuple[str, ...]


class Gpu(Row):
    bf16_types: tuple[str, ...]
    empty_kernel_registers: int


class Policy(Row):
    elf: Elf
    named_versions: dict[str, str]
    libraries: Libraries
    wheel_requirements: dict[str, tuple[str, ...]]
    manylinux_aliases: dict[str, str]
    gpu: Gpu


POLICY = Policy(**table("audit"))


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
