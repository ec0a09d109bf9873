"""Write an op that holds its code once for each vector unit, and picks one when it is loaded.

Each further level is a copy of the op's sources in a namespace of its own, in the same translation unit, so
PyTorch's headers are parsed once, and their inline code stays at the cell's level. Only what the op's own
headers declare gets the wider instructions. That covers the loops, and leaves out the constructors of static
objects, which run on every CPU.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Level:
    """`name` is PyTorch's, `macro` DeepSpeed's, and `features` are GCC's."""

    name: str
    macro: str
    features: tuple[str, ...] = ()


_AVX2 = ("avx2", "fma", "f16c")
_SCALAR = Level("default", "__SCALAR__")
LEVELS = {
    "x86_64": (
        _SCALAR,
        Level("avx2", "__AVX256__", _AVX2),
        Level("avx512", "__AVX512__", (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")),
    ),
    # Every such CPU has VSX. The scalar code is there to be compared with.
    "ppc64le": (_SCALAR, Level("vsx", "__VSX__")),
}
_SYSTEM_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<.*", re.MULTILINE)
_OWN_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"/]+)"', re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_VECTOR_CODE = re.compile(r"__AVX(256|512)__|\bSIMD_WIDTH\b")

_START = """\
#if defined(__x86_64__)
#include <immintrin.h>
#endif
#include <strings.h>
#include <torch/extension.h>
#pragma push_macro("PYBIND11_MODULE")
#undef PYBIND11_MODULE
#define PYBIND11_MODULE(name, m) static void bind_level(pybind11::module_& m)
"""
_END = """\
#pragma pop_macro("PYBIND11_MODULE")
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)
{
    const struct { const char* name; bool runs; void (*bind)(pybind11::module_&); } levels[] = {%s};
    const char* limit = getenv("ATEN_CPU_CAPABILITY");
    pybind11::dict binders;
    auto chosen = levels[0];
    bool allowed = !limit || strcasecmp(limit, "default");
    for (auto level : levels) {
        if (!level.runs) break;
        if (allowed) chosen = level;
        if (limit && !strcasecmp(limit, level.name)) allowed = false;
        binders[level.name] = pybind11::cpp_function([level](pybind11::module_ to) { level.bind(to); });
    }
    chosen.bind(m);
    m.attr("simd") = chosen.name;
    // For tests and benchmarks: each fills a new module with the functions of one level that this CPU runs.
    m.attr("simd_binders") = binders;
}
"""


def with_levels(arch: str, own: str, sources: list[Path], includes: list[Path], unit: Path) -> str:
    """The text of `unit`, from the level whose macro is `own` upwards. The copies go beside it."""
    headers = _vector_headers(sources, includes)
    code = "".join(map(_text, (*sources, *headers)))
    first = [level.macro for level in LEVELS[arch]].index(own)
    lowest, *wider = LEVELS[arch][first:]
    lines = [_START, *(f"#undef {level.macro}" for level in wider)]
    lines += [f'#include "{os.path.relpath(source, unit.parent)}"' for source in sources]
    rows = [f'{{"{lowest.name}", true, bind_level}}']
    macros = sorted({*_DEFINE.findall(code), *(level.macro for level in LEVELS[arch])})
    for level in (level for level in wider if level.macro in code):
        folder = f"{unit.stem}/{level.name}"
        _copy(level, sources, headers, unit.parent / folder)
        lines += [*(f"#undef {name}" for name in macros), f"#define {level.macro} 1"]
        lines += [f"namespace at_{level.name} {{", *(f'#include "{folder}/{s.name}"' for s in sources), "}"]
        # No CPU has the others without f16c, which GCC before 11 cannot ask for.
        runs = [f'__builtin_cpu_supports("{name}")' for name in level.features if name != "f16c"]
        rows.append(f'{{"{level.name}", {" && ".join(["true", *runs])}, at_{level.name}::bind_level}}')
    return "\n".join([*lines, _END % ", ".join(rows)])


def _vector_headers(sources: list[Path], includes: list[Path]) -> list[Path]:
    """The op's own headers that differ from level to level."""
    found: list[Path] = []
    waiting = list(sources)
    while waiting:
        file = waiting.pop()
        for name in _OWN_INCLUDE.findall(_text(file)):
            places = (folder / name for folder in (file.parent, *includes))
            header = next((place for place in places if place.is_file()), None)
            if header and header not in found and _VECTOR_CODE.search(_text(header)):
                found.append(header)
                waiting.append(header)
    return found


def _copy(level: Level, sources: list[Path], headers: list[Path], folder: Path) -> None:
    """System headers are left out: the lowest level has included them, outside any namespace."""
    folder.mkdir(parents=True, exist_ok=True)
    target = f'#pragma GCC push_options\n#pragma GCC target("{",".join(level.features)}")\n'
    for file in (*sources, *headers):
        text = f'#line 1 "{file}"\n{_SYSTEM_INCLUDE.sub("", _text(file))}\n'
        if file in headers and level.features:
            text = f"{target}{text}#pragma GCC pop_options\n"
        (folder / file.name).write_text(text, encoding="latin-1")


def _text(file: Path) -> str:
    # Latin-1 keeps every byte.
    return file.read_text(encoding="latin-1")
