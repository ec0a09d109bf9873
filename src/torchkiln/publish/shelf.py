"""One conda channel on disk. A package is on it once its index, which is replaced in one step, names it."""

import asyncio
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rattler.index import index_fs

from torchkiln.errors import KilnError
from torchkiln.fetch.conda import SUBDIRS
from torchkiln.fetch.sources import CondaPackage
from torchkiln.files import replacing, sha256_of, write_text
from torchkiln.publish.record import BuildRecord

_SECTIONS = ("packages", "packages.conda")


@dataclass(frozen=True)
class Shelf:
    """A package is named by its path, SUBDIR/FILE. Whoever changes a shelf holds the channel's lock."""

    folder: Path

    def create(self) -> None:
        for subdir in SUBDIRS:
            if not self._index(subdir).exists():
                empty = {"info": {"subdir": subdir}, **{section: {} for section in _SECTIONS}}
                write_text(self._index(subdir), json.dumps(empty))

    def packages(self) -> dict[str, CondaPackage]:
        return {package.path: package for subdir in SUBDIRS for package in self._listed(subdir)}

    def has(self, path: str) -> bool:
        return path in self.packages()

    def record(self, path: str) -> BuildRecord:
        return BuildRecord.read(self.folder / f"{path}.json")

    def records(self) -> list[BuildRecord]:
        """Oldest first. Packages that other tools put here have none."""
        paths = (path for path in self.packages() if (self.folder / f"{path}.json").exists())
        return sorted(map(self.record, paths), key=lambda record: record.created)

    def write_record(self, record: BuildRecord) -> None:
        record.write(self.folder / f"{record.path}.json")

    def add(self, file: Path, record: BuildRecord) -> None:
        """The record first, then the file, then the index: each step leaves the shelf usable."""
        if self.has(record.path):
            return
        self.write_record(record)
        with replacing(self.folder / record.path) as part:
            shutil.copyfile(file, part)
        self._reindex(record.path, listed=True)

    def remove(self, path: str) -> None:
        self._reindex(path, listed=False)
        (self.folder / path).unlink(missing_ok=True)
        (self.folder / f"{path}.json").unlink(missing_ok=True)

    def problems(self) -> list[str]:
        """What is wrong with the files that the index names."""
        found = []
        for path, package in self.packages().items():
            file = self.folder / path
            if not file.is_file():
                found.append(f"{file} is missing")
            elif sha256_of(file) != package.entry["sha256"]:
                found.append(f"{file} does not have the hash that the index states")
            elif not (self.folder / f"{path}.json").is_file():
                found.append(f"{file} has no build record")
            elif self.record(path).sha256 != package.entry["sha256"]:
                found.append(f"{file} is not the file that its build record describes")
        return found

    def _index(self, subdir: str) -> Path:
        return self.folder / subdir / "repodata.json"

    def _listed(self, subdir: str) -> list[CondaPackage]:
        if not self._index(subdir).exists():
            return []
        try:
            index = json.loads(self._index(subdir).read_bytes())
        except ValueError as error:
            raise KilnError(f"The index {self._index(subdir)} is damaged: {error}.") from error
        return [CondaPackage(*item) for section in _SECTIONS for item in index.get(section, {}).items()]

    def _reindex(self, path: str, *, listed: bool) -> None:
        """Index links to the packages in a folder aside, then move that index in."""
        subdir, file_name = path.split("/")
        names = {package.file_name for package in self._listed(subdir)}
        with tempfile.TemporaryDirectory() as temporary:
            aside = Path(temporary, subdir)
            aside.mkdir()
            shutil.copyfile(self._index(subdir), aside / "repodata.json")
            for name in names | {file_name} if listed else names - {file_name}:
                (aside / name).symlink_to((self.folder / subdir / name).absolute())
            asyncio.run(index_fs(aside.parent, write_zst=False, write_shards=False))
            with replacing(self._index(subdir)) as part:
                shutil.copyfile(aside / "repodata.json", part)
