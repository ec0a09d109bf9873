"""What decides whether a C++ or CUDA file may share a translation unit with another."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_COMMENT_OR_TEXT = re.compile(r'//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|\'\\?.\'', re.DOTALL)
_NAME = re.compile(r"(?<![\w.])(?<!->)[A-Za-z_]\w*")
_MACRO = re.compile(r"^[ \t]*#[ \t]*(?:define|undef)[ \t]+(\w+)", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include\b.*", re.MULTILINE)
# These outlast the file, or bring in definitions that are not looked at here.
_UNSAFE = re.compile(
    r'^[ \t]*#[ \t]*(pragma[ \t]+(GCC[ \t]+(optimize|target|visibility)|pack)|include.*\.(c|cc|cpp|cu)[">])',
    re.MULTILINE,
)
# Macros whose absence can only cause an error, or that mean nothing on Linux.
_HARMLESS = re.compile(
    r"TORCH_ASSERT_\w+|__STDC_FORMAT_MACROS|_USE_MATH_DEFINES|NOMINMAX|WIN32_LEAN_AND_MEAN"
)
# TorchScript tries overloads, and runs passes, in the order in which they were registered.
# pybind11's class_ is another, which runs only when the module's init calls it.
_REGISTERS = re.compile(
    r"\b([Rr]egisterOperators?|TORCH_LIBRARY(_FRAGMENT)?|Register\w*Pass|(?<!py::)(?<!pybind11::)class_)\b"
)
_DISPATCH = re.compile(r"\b_?AT_DISPATCH_")
# One switch over data types compiles about as long as this many bytes of other code.
_DISPATCH_BYTES = 7000


@dataclass(frozen=True)
class Tag:
    file: str
    name: str
    function: bool
    hidden: bool
    scope: str
    signature: str


@dataclass(frozen=True)
class Facts:
    """`own` are the names that it keeps to itself, `used` all that it could look up."""

    own: frozenset[str]
    own_functions: frozenset[str]
    used: frozenset[str]
    macros: tuple[str, ...]
    weight: int
    registers: bool
    alone: bool


def read_facts(files: Iterable[Path]) -> dict[Path, Facts]:
    paths = sorted(set(files))
    own = _own_names(paths)
    return {path: facts_of(path.read_text(encoding="utf-8", errors="replace"), own[path]) for path in paths}


def code_of(text: str) -> str:
    return _COMMENT_OR_TEXT.sub(" ", text)


def facts_of(text: str, own: list[Tag]) -> Facts:
    code = code_of(text)
    body = _INCLUDE.sub("", code)
    last_include = max((match.start() for match in _INCLUDE.finditer(code)), default=0)
    # A macro that steers a header would come too late once another file has included that header.
    steers = any(not _HARMLESS.fullmatch(name) for name in _MACRO.findall(code[:last_include]))
    return Facts(
        own=frozenset(tag.name for tag in own),
        own_functions=frozenset(
            tag.name for tag in own if tag.function and not tag.name.startswith("operator ")
        ),
        used=frozenset(_NAME.findall(body)),
        macros=tuple(sorted(set(_MACRO.findall(code)))),
        weight=len(code) + _DISPATCH_BYTES * len(_DISPATCH.findall(code)),
        registers=bool(_REGISTERS.search(body)),
        alone=steers or bool(_UNSAFE.search(text)),
    )


def read_tags(files: Iterable[str], kinds: str) -> list[Tag]:
    """The names of ctags' `kinds` that the files declare outside classes and functions."""
    command = ["ctags", "-x", "--language-force=C++", f"--kinds-C++={kinds}", "--sort=no", "-L", "-"]
    command += ["--_xformat=%F\t%N\t%K\t%{file}\t%{scopeKind}\t%s\t%{signature}"]
    listing = subprocess.run(
        command, input="\n".join(files), stdout=subprocess.PIPE, text=True, errors="replace", check=True
    ).stdout
    tags = []
    for line in listing.splitlines():
        file, name, kind, static, scope_kind, scope, signature = line.split("\t", 6)
        if scope_kind in ("", "-", "namespace", "enum"):
            # A macro with a body, such as TORCH_LIBRARY, looks like a function.
            hidden = (static != "-" or "__anon" in scope) and not name.isupper()
            tags.append(Tag(file, name, kind == "function", hidden, scope.strip("-"), signature))
    return tags


def _own_names(paths: list[Path]) -> dict[Path, list[Tag]]:
    """Static functions, all in an unnamed namespace, and the types and variables of each file."""
    own = defaultdict(list)
    for tag in read_tags(map(str, paths), "cefgstuv"):
        if tag.hidden or not tag.function:
            own[Path(tag.file)].append(tag)
    return own
