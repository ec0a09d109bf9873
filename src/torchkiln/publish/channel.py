"""The user's channel, with its base and staging channels."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from torchkiln.cell import Cell
from torchkiln.checks import failures
from torchkiln.errors import KilnError
from torchkiln.fetch.sources import CondaPackage
from torchkiln.publish.metapackage import write_metapackage
from torchkiln.publish.record import BuildRecord
from torchkiln.publish.shelf import Shelf


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.main = Shelf(self.folder)
        self.base = Shelf(self.folder / "base")
        self.staging = Shelf(self.folder / "staging")

    @property
    def shelves(self) -> dict[str, Shelf]:
        return {"main": self.main, "base": self.base, "staging": self.staging}

    def shelf_for(self, base: bool) -> Shelf:
        return self.base if base else self.main

    def create(self) -> None:
        with self._changing():
            for shelf in self.shelves.values():
                shelf.create()

    def holder(self, path: str) -> Shelf:
        for shelf in self.shelves.values():
            if shelf.has(path):
                return shelf
        raise KilnError(f"{self.folder} has no {path}.")

    def locate(self, path: str) -> tuple[CondaPackage, Path]:
        shelf = self.holder(path)
        return shelf.packages()[path], shelf.folder / path

    def stage(self, file: Path, record: BuildRecord) -> None:
        with self._changing():
            self.staging.add(file, record)

    def update(self, record: BuildRecord) -> None:
        """Store new test results, unless another run has put a different file in that package's place."""
        with self._changing():
            shelf = self.holder(record.path)
            if shelf.record(record.path).sha256 == record.sha256:
                shelf.write_record(record)

    def promote(self, record: BuildRecord) -> None:
        """Move a package out of staging. A published file is never replaced."""
        with self._changing():
            if self.staging.has(record.path):
                self.shelf_for(record.base).add(self.staging.folder / record.path, record)
                self.staging.remove(record.path)

    def accept_gpu_results(self, record: BuildRecord) -> None:
        """Store them, and publish the package if they were all that it waited for in staging."""
        self.update(record)
        if self.staging.has(record.path) and record.audit and not failures([*record.audit, *record.smoke]):
            self.promote(record)
            self.select([record])

    def stacks(self) -> dict[Cell, list[BuildRecord]]:
        """For each cell, the packages that its newest metapackage selects."""
        records = self.main.records()
        newest = {record.cell: record for record in _metapackages(records)}
        return {cell: [item for item in records if item.pin in meta.needs] for cell, meta in newest.items()}

    def select(self, records: list[BuildRecord]) -> None:
        """Make published packages of one cell the ones that its metapackage installs."""
        cell = records[0].cell
        with self._changing():
            stack = self.stacks().get(cell, [])
            members = list({record.package: record for record in (*stack, *records)}.values())
            if {member.pin for member in members} != {record.pin for record in stack}:
                versions = [
                    int(meta.version) for meta in _metapackages(self.main.records()) if meta.cell == cell
                ]
                with tempfile.TemporaryDirectory() as folder:
                    self.main.add(*write_metapackage(Path(folder), max(versions, default=0) + 1, members))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".publish.lock"):
                yield
        except OSError as error:
            raise KilnError(
                f"Cannot write to the channel {self.folder}: {error.strerror or error}."
            ) from error


def _metapackages(records: list[BuildRecord]) -> list[BuildRecord]:
    """By version, not by time: the clocks of a cluster's nodes differ."""
    return sorted(
        (record for record in records if record.is_metapackage), key=lambda record: int(record.version)
    )
