"""What an environment's libraries need of libstdc++ and of torch, read without loading them."""

import re
from collections.abc import Iterable
from pathlib import Path

from elftools.elf.elffile import ELFFile
from packaging.version import Version

from torchkiln.audit.elf import DAMAGED

_GLIBCXX = re.compile(rb"\0GLIBCXX_(3\.4(?:\.\d+)?)(?=\0)")
# Functions of c10 that take a std::string, which the two ABIs mangle differently.
_NEW_ABI = re.compile(rb"\0_ZN3c10\w*St7__cxx1112basic_string")
_OLD_ABI = re.compile(rb"\0_ZN3c10\w*RKSs")


def _names(file: Path) -> bytes:
    """The names of the symbols and symbol versions that a library has or needs."""
    try:
        with file.open("rb") as stream:
            table = ELFFile(stream).get_section_by_name(".dynstr")
            return bytes(table.data()) if table else b""
    except DAMAGED:
        return b""


def newest_glibcxx(files: Iterable[Path]) -> str | None:
    """For libstdc++ itself, the newest version that it has; for other files, the newest that they need."""
    versions = (found.decode() for file in files for found in _GLIBCXX.findall(_names(file)))
    return max(versions, key=Version, default=None)


def uses_cxx11_abi(file: Path) -> bool | None:
    """None for an extension that passes torch no string."""
    names = _names(file)
    return True if _NEW_ABI.search(names) else False if _OLD_ABI.search(names) else None
