"""From a request to a cell, by the tables alone: nothing is downloaded to refuse one."""

from dataclasses import dataclass

from packaging.version import Version

from torchkiln import host, rules
from torchkiln.cell import Cell
from torchkiln.config import Request
from torchkiln.errors import RefusedError, unknown_name
from torchkiln.plan import spelling
from torchkiln.plan.compilers import CudaChoice, GccChoice, choose_cuda, choose_gcc, served_cudas
from torchkiln.plan.conflict import ConflictError, alternatives, nearest
from torchkiln.toolchain import site

DEFAULT_PYTHON = "3.11"
# Edits that each drop one of the demands which can rule out a ready PyTorch.
_TOWARDS_READY_TORCH: list[dict[str, object]] = [
    {"torch_version": None},
    {"python": None},
    {"glibc": None},
    {"cuda": None, "gpu_arch": ()},
]


@dataclass(frozen=True)
class Choice:
    """`ready` is None if the cell's PyTorch would come from source, `deepspeed` if that is not asked for."""

    request: Request
    cell: Cell
    ready: rules.ReadyTorch | None
    deepspeed: str | None
    ops: tuple[str, ...]
    own_gcc: site.SiteGcc | None
    own_cuda: site.SiteCuda | None


def choose(request: Request) -> Choice:
    """The cell for a request, or a refusal with the reason and the nearest request that works."""
    request = spelling.normalise(request)
    try:
        return _choose(request)
    except ConflictError as conflict:
        working = nearest(request, _choose)
        raise RefusedError(conflict.reason, working.command() if working else None) from None


def choose_nearest(request: Request) -> Choice | None:
    """The cell for a request, or for the nearest one that works."""
    working = nearest(spelling.normalise(request), _choose)
    return _choose(working) if working else None


def _choose(request: Request) -> Choice:
    arch = spelling.target_of(request)
    if host.arch().name not in ("x86_64", arch.name):
        raise RefusedError(f"A {host.arch().name} host builds only for itself, not for {arch.name}.")
    if (cpu := request.cpu or arch.default_cpu) not in arch.cpus:
        raise unknown_name(f"CPU level for {arch.name}", cpu, arch.cpus)
    wanted = _wanted(request)
    cuda = choose_cuda(request, arch)
    gcc = choose_gcc(request, arch, cuda)
    ready = _ready_torch(request, arch, cuda, wanted.get("deepspeed"))
    torch = ready.version if ready else rules.SOURCE_TORCH
    python = request.python or (ready.pythons[0] if ready else DEFAULT_PYTHON)
    _check_torch(request, arch, ready, python, gcc, cuda)
    glibc = max(gcc.glibc, ready.glibc, key=Version) if ready else gcc.glibc
    version, gpus = (cuda.version, cuda.gpu_archs) if cuda else (None, ())
    cell = Cell(arch.name, cpu, glibc, gcc.major, version, gpus, python, torch)

    deepspeed = _deepspeed(request, cell, ready, wanted["deepspeed"]) if "deepspeed" in wanted else None
    if request.ops and not deepspeed:
        raise ConflictError("--ops chooses DeepSpeed's ops, and deepspeed is not asked for.", [{"ops": ()}])
    ops = _ops(request, cell, deepspeed) if deepspeed else ()
    return Choice(request, cell, ready, deepspeed, ops, gcc.own, cuda.own if cuda else None)


def _wanted(request: Request) -> dict[str, str | None]:
    """Each package that is asked for, with its version if one is."""
    wanted: dict[str, str | None] = {}
    for word in request.packages or ("deepspeed",):
        name, _, version = word.partition("=")
        without = tuple(other for other in request.packages if other != word)
        if name in spelling.WITHOUT_RECIPE:
            raise ConflictError(f"This release has no recipe for {name}.", [{"packages": without}])
        if version and (name != "deepspeed" or version not in rules.DEEPSPEEDS):
            known = list(rules.DEEPSPEEDS) if name == "deepspeed" else []
            words = [f"{name}={change[name]}" for change in alternatives(name, known, version)] or [name]
            reason = f"There is no recipe for {name} {version}, only for {', '.join(words)}."
            raise ConflictError(reason, ({"packages": (*without, other)} for other in words))
        if version and wanted.get(name):
            raise ConflictError(f"A cell holds one version of {name}.", [{"packages": without}])
        for package in spelling.PACKAGES if name == "all" else [name]:
            wanted[package] = version or wanted.get(package)
    return wanted


def _ready_torch(
    request: Request, arch: rules.Arch, cuda: CudaChoice | None, deepspeed: str | None
) -> rules.ReadyTorch | None:
    rows = [
        row
        for row in rules.READY_TORCHES
        if row.arch == arch.name
        and (bool(row.cuda and rules.within(cuda.version, row.cuda)) if cuda else not row.cuda)
        and request.python in (None, *row.pythons)
        and (not request.glibc or Version(row.glibc) <= Version(request.glibc))
        and (not request.torch_version or row.version.startswith(f"{request.torch_version}."))
    ]
    fitting = [
        row for row in rows if not deepspeed or rules.within(row.version, rules.DEEPSPEEDS[deepspeed].torch)
    ]
    return next(iter(fitting or rows), None)


def _check_torch(
    request: Request,
    arch: rules.Arch,
    ready: rules.ReadyTorch | None,
    python: str,
    gcc: GccChoice,
    cuda: CudaChoice | None,
) -> None:
    version = ready.version if ready else rules.SOURCE_TORCH
    row = rules.TORCHES[version]
    if request.torch_version and not version.startswith(f"{request.torch_version}."):
        reason = f"No ready PyTorch {request.torch_version} fits this request on {arch.name}."
        raise ConflictError(reason, _TOWARDS_READY_TORCH)
    if not rules.within(python, row.python):
        pythons = [python for row in rules.READY_TORCHES for python in row.pythons]
        reason = f"PyTorch {version} needs Python {row.python}, not {python}."
        raise ConflictError(reason, alternatives("python", pythons, python))
    if gcc.own and Version(gcc.own.version) < Version(row.oldest_gcc):
        reason = (
            f"PyTorch {version} needs GCC {row.oldest_gcc} or later, and {gcc.own.cc} is {gcc.own.version}."
        )
        raise ConflictError(reason, alternatives("gcc", arch.gccs, gcc.major))
    if cuda and not ready and not rules.within(cuda.version, row.cuda):
        reason = f"PyTorch {version} needs CUDA {row.cuda}, not {cuda.version}."
        raise ConflictError(reason, alternatives("cuda", served_cudas(arch), cuda.version))


def _deepspeed(request: Request, cell: Cell, ready: rules.ReadyTorch | None, version: str | None) -> str:
    if ready is None:
        reason = (
            f"No ready PyTorch fits {cell.id}. It needs PyTorch {cell.torch} built from source, and this "
            "release has no recipe for that. `probe` builds in that cell."
        )
        raise ConflictError(reason, _TOWARDS_READY_TORCH)
    for candidate in [version] if version else sorted(rules.DEEPSPEEDS, key=Version, reverse=True):
        row = rules.DEEPSPEEDS[candidate]
        if rules.within(cell.torch, row.torch) and rules.within(cell.python, row.python):
            return candidate
    reason = (
        f"DeepSpeed {candidate} needs PyTorch {row.torch} and Python {row.python}, and the ready PyTorch for "
        f"this request is {cell.torch} with Python {cell.python}."
    )
    unpinned = tuple(word.partition("=")[0] for word in request.packages)
    raise ConflictError(reason, [{"torch_version": None}, {"python": None}, {"packages": unpinned}])


def _ops(request: Request, cell: Cell, version: str) -> tuple[str, ...]:
    table = rules.DEEPSPEEDS[version].ops
    possible = [
        name
        for name, op in table.items()
        if (cell.cuda or not op.cuda) and cell.arch in (op.arches or [cell.arch])
    ]
    for name in request.ops:
        if name not in table:
            raise unknown_name(f"op of DeepSpeed {version}", name, table)
        if name not in possible:
            needs_cuda = table[name].cuda and not cell.cuda
            reason = f"{name} needs --cuda." if needs_cuda else f"{name} does not build for {cell.arch}."
            with_cuda = alternatives("cuda", served_cudas(cell.target), "12.4") if needs_cuda else []
            raise ConflictError(reason, [*with_cuda, {"ops": tuple(op for op in request.ops if op != name)}])
    chosen = set(request.ops or (name for name in possible if table[name].default))
    chosen.update(*(table[name].needs for name in chosen))
    return tuple(name for name in table if name in chosen)
