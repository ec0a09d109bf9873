"""Inputs, named by registry coordinate and hash. No address is ever part of one."""

from dataclasses import dataclass
from typing import Any, Literal

Registry = Literal["conda", "debian", "pypi"]


@dataclass(frozen=True)
class Source:
    """`path` is SUBDIR/FILE on conda-forge, a path below a Debian mirror, or PROJECT/FILE on PyPI."""

    registry: Registry
    path: str
    sha256: str
    size: int = 0

    @property
    def file_name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class CondaPackage:
    """A package's file name and its entry in repodata.json."""

    file_name: str
    entry: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.entry["name"])

    @property
    def version(self) -> str:
        return str(self.entry["version"])

    @property
    def path(self) -> str:
        return f"{self.entry['subdir']}/{self.file_name}"

    @property
    def pin(self) -> str:
        """The requirement that only this build meets."""
        return f"{self.name} =={self.version} {self.entry['build']}"

    @property
    def source(self) -> Source:
        return Source("conda", self.path, self.entry["sha256"], self.entry["size"])
