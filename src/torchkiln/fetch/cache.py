"""The cache folder, which several runs may use at once."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torchkiln.errors import RefusedError
from torchkiln.files import fingerprint
from torchkiln.locks import locked


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        # Compiler flags and conda's prefix replacement split or mangle anything else.
        if odd := re.search(r"[^A-Za-z0-9_./+@-]", str(self.root)):
            raise RefusedError(
                f"The cache folder {str(self.root)!r} has {odd[0]!r} in its path, which conda builds cannot "
                "work under. Give --cache-dir a path of ASCII letters, digits and _.+@- only."
            )

    @property
    def packages(self) -> Path:
        """Unpacked conda packages, shared with the recipe engine."""
        return self.root / "rattler" / "pkgs"

    def new_log(self, name: str) -> Path:
        return self.root / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{name}.log"

    def lock(self, name: str) -> contextlib.AbstractContextManager[None]:
        return locked(self.root / "locks" / f"{name}.lock")

    def once(self, name: str, inputs: object, make: Callable[[Path], object]) -> Path:
        """The folder that `make` fills for these inputs. One that was left half made is made again."""
        # Made in place, because an installed conda prefix cannot be moved.
        folder = self.root / "tools" / f"{name}-{fingerprint([inputs, str(self.root)])[:12]}"
        done = folder / ".complete"
        with self.lock(folder.name):
            if not done.exists():
                make(emptied(folder))
                done.touch()
        return folder

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on the cache's file system, so that environments in it are made of hard links."""
        (self.root / "tmp").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root / "tmp") as folder:
            yield Path(folder)


def emptied(folder: Path) -> Path:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder
