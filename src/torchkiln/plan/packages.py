"""What each of our recipes needs to know in order to build for a cell."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from packaging.version import Version

from torchkiln import resources, rules
from torchkiln.audit.run import Module
from torchkiln.cell import Cell
from torchkiln.fetch import debian
from torchkiln.fetch.sources import Source
from torchkiln.fetch.store import Bundle, Store
from torchkiln.plan.choice import Choice
from torchkiln.toolchain.compilers import Toolchain, make_toolchain
from torchkiln.toolchain.cuda import resolve_cuda
from torchkiln.toolchain.gcc import resolve_gcc

HJSON = Source(
    "pypi", "hjson/hjson-3.1.0.tar.gz", "55af475a27cf83a7969c808399d7bccdec8fb836a07ddbd574587593b9cdcf75"
)
GCC_RUNTIME = {"libgcc": "libgcc_s.so.1", "libgomp": "libgomp.so.1", "libstdcxx": "libstdc++.so.6"}
# The system's glibc, the compiler's runtime and Python come from elsewhere.
_DEBIAN_LIBRARIES = r"(?!(libc6|libgcc-s1|libgomp1|libstdc\+\+6|python3.*|libpython3.*|.*-dev|.*-test)$).*"
# CPU seconds on a 2 GHz Xeon, for estimates.
_OP_SECONDS = {"async_io": 60, "transformer": 330, "fused_adam": 110, "fused_lamb": 130, "fused_lion": 110}
_USUAL_OP_SECONDS = 45


@dataclass(frozen=True)
class Package:
    """`cell` is what the package is audited against. A base package serves every cell of its architecture."""

    name: str
    version: str
    recipe: str
    cell: Cell
    build_pattern: str
    base: bool = False
    context: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    sources: tuple[Source, ...] = ()
    patches: tuple[Path, ...] = ()
    tree: Path | None = None
    debs: tuple[Bundle, ...] = ()
    toolchain: Toolchain | None = None
    pinned: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    serial_seconds: int = 10
    compile_seconds: int = 0


Supplier = Callable[[], Package]


def _compiled(store: Store, choice: Choice, name: str, version: str, *, math_libraries: bool) -> Package:
    cell = choice.cell
    gcc = resolve_gcc(store, cell.target, cell.gcc, choice.own_gcc)
    cuda = resolve_cuda(store, cell, choice.own_cuda, math_libraries=math_libraries)
    release = gcc.runtime
    # conda-forge's x86_64 PyTorch may bring LLVM's OpenMP, which only the mutex package lets stand in.
    openmp = "_openmp_mutex >=4.5" if cell.arch == "x86_64" else "libgomp"
    runtime = [f"__glibc >={cell.glibc}", f"libgcc >={release}", f"libstdcxx >={release}", openmp]
    return Package(
        name,
        version,
        recipe=name,
        cell=cell,
        build_pattern="_".join([*cell.toolchain_tags[2:], "h{}_0"]).replace(".", ""),
        context={"python": cell.python, "cuda": cell.cuda or "", "runtime": runtime},
        variables={
            "KILN_ARCH": cell.arch,
            "KILN_TRIPLE": cell.target.triple,
            "KILN_CPU_FLAGS": cell.cpu_level.flags,
            "KILN_SIMD": cell.cpu_level.simd,
            "KILN_PYTHON_VERSION": cell.python,
            "TORCH_CUDA_ARCH_LIST": ";".join(cell.gpu_archs),
        },
        toolchain=make_toolchain(store, gcc, cuda),
    )


def modules_of(name: str, version: str, ops: tuple[str, ...], cell: Cell) -> tuple[Module, ...]:
    """The extension modules that a package must hold."""
    if name == "probe":
        return (Module("probe", "kiln_probe/_core", cuda=bool(cell.cuda), bf16=bool(cell.cuda)),)
    rows = {op: rules.DEEPSPEEDS[version].ops[op] for op in ops}
    return tuple(Module(op, row.module, row.cuda, row.bf16) for op, row in rows.items())


def probe(store: Store, choice: Choice) -> Package:
    return replace(
        _compiled(store, choice, "probe", "1.0.0", math_libraries=False),
        tree=resources.PACKAGES / "probe",
        serial_seconds=10,
        compile_seconds=40 if choice.cell.cuda else 20,
    )


def deepspeed(store: Store, choice: Choice, version: str, torch: rules.ReadyTorch) -> Package:
    row, cuda = rules.DEEPSPEEDS[version], choice.cell.cuda
    ops = {name: row.ops[name] for name in choice.ops}
    libraries = {library for op in ops.values() for library in op.libraries}
    if cuda:
        cuda_libraries = libraries & {"libcublas", "libcurand"}
        runtime = {"cudatoolkit"} if Version(cuda).major < 12 else {"cuda-cudart", *cuda_libraries}
        libraries = (
            libraries - cuda_libraries | runtime | {f"cuda-version >={cuda},<{Version(cuda).major + 1}"}
        )
    package = _compiled(store, choice, "deepspeed", version, math_libraries=True)
    context = {
        "torch": f"pytorch =={torch.version} {torch.build}",
        "libraries": sorted(libraries),
        "dependencies": [*row.run, *(row.run_cuda if cuda else ())],
    }
    return replace(
        package,
        context={**package.context, **context},
        variables={**package.variables, "KILN_OPS": " ".join(ops)},
        sources=(Source("pypi", f"deepspeed/deepspeed-{version}.tar.gz", row.sha256),),
        patches=tuple(resources.patches_for("deepspeed", version)),
        pinned=("pytorch", "libtorch"),
        ops=choice.ops,
        serial_seconds=30,
        compile_seconds=sum(_OP_SECONDS.get(name, _USUAL_OP_SECONDS) for name in ops),
    )


def hjson(cell: Cell) -> Package:
    return Package("hjson-py", "3.1.0", "base/hjson-py", cell, "pyh{}_0", base=True, sources=(HJSON,))


def debian_base(store: Store, choice: Choice) -> dict[str, Supplier]:
    """The packages that stand in for conda-forge's on an architecture where it has no PyTorch."""
    from_gcc = {name: partial(_gcc_runtime, store, choice, name) for name in GCC_RUNTIME}
    return {**from_gcc, **{name: partial(_repackaged, store, choice, name) for name in rules.DEBIAN_BASE}}


def _base_cell(cell: Cell, glibc: str, gcc: str) -> Cell:
    return replace(cell, glibc=glibc, gcc=gcc, cuda=None, gpu_archs=())


def _gcc_runtime(store: Store, choice: Choice, name: str) -> Package:
    arch, own = choice.cell.target, choice.own_gcc
    gcc = resolve_gcc(store, arch, arch.default_gcc, own)
    glibc = own.glibc if own else arch.gccs[arch.default_gcc].glibc
    return Package(
        name,
        gcc.version,
        recipe="base/gcc-runtime",
        cell=_base_cell(choice.cell, glibc, gcc.version.partition(".")[0]),
        build_pattern="h{}_0",
        base=True,
        context={"glibc": glibc},
        variables={"KILN_LIBRARY": GCC_RUNTIME[name]},
        toolchain=make_toolchain(store, gcc),
        serial_seconds=5,
    )


def _repackaged(store: Store, choice: Choice, name: str) -> Package:
    arch, row = choice.cell.target, rules.DEBIAN_BASE[name]
    debs = store.debs(arch.debian, row.packages, _DEBIAN_LIBRARIES)
    count = len(row.packages)
    return Package(
        name,
        debian.upstream_version(debs[0]),
        recipe="base/debian",
        cell=_base_cell(choice.cell, debian.GLIBC, debian.GCC),
        build_pattern=f"debian_h{{}}_0{row.build_suffix}",
        base=True,
        context={
            "glibc": debian.GLIBC,
            "python": debian.PYTHON,
            "run": list(row.run),
            "license": row.license,
        },
        variables={"KILN_TRIPLE": arch.triple},
        debs=(Bundle("own", debs=debs[:count]), Bundle("libraries", debs=debs[count:])),
        serial_seconds=row.seconds,
    )
