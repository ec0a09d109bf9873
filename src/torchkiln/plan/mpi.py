"""Builds a package on the site's own MPI, which stays outside every environment."""

import re
from dataclasses import replace
from pathlib import Path

from torchkiln.catalog.render import Rendered
from torchkiln.catalog.rules import arch_of
from torchkiln.inspect.elf import DAMAGED, Binary, read_binary
from torchkiln.plan.packages import Package
from torchkiln.util.errors import RefusedError
from torchkiln.util.files import sha256_of

_FOLDERS = ("lib", "lib64", "lib/release")
# The first is Spectrum MPI's.
_NAMES = ("libmpi_ibm.so", "libmpi.so", "libmpich.so")
_WHERE = "the folder that has its bin/mpicc"


def with_site_mpi(package: Package, given: Path | None) -> Package:
    """Its wrappers are never run, since a cross build could not. Its header goes into the build string."""
    if not given:
        raise RefusedError(f"{package.name} is built on your site's MPI. Give --mpi DIR, {_WHERE}.")
    home = given.absolute()
    if not re.fullmatch(r"[\w/.+@=-]+", str(home), re.ASCII):
        raise RefusedError(f"A library's search path cannot hold {home}. Give --mpi a link of a plain name.")
    library = _library_in(home)
    if library.machine != arch_of(package.cell).elf_machine:
        raise RefusedError(f"{library.copy} is not for {package.cell.arch}. Give --mpi that cluster's MPI.")
    folder = library.copy.parent
    variables = {
        "KILN_MPI_HEADERS": str(home / "include"),
        "KILN_MPI_DIGEST": sha256_of(home / "include/mpi.h"),
        "KILN_SITE_LIBRARY": str(folder / (library.soname or library.copy.name)),
    }
    document = package.rendered.document
    linking = dict(document["build"].get("dynamic_linking", {}))
    linking["rpath_allowlist"] = [*linking.get("rpath_allowlist", []), str(folder)]
    build = {**document["build"], "dynamic_linking": linking}
    return replace(
        package, variables=package.variables | variables, rendered=Rendered({**document, "build": build})
    )


def _library_in(home: Path) -> Binary:
    files = (home / folder / name for name in _NAMES for folder in _FOLDERS)
    if not (file := next(filter(Path.is_file, files), None)) or not (home / "include/mpi.h").is_file():
        raise RefusedError(f"{home} lacks include/mpi.h or lib/libmpi.so. Give --mpi {_WHERE}.")
    try:
        return read_binary(file.name, file)
    except DAMAGED as error:
        raise RefusedError(f"{file} is no shared library: {error}.") from error
