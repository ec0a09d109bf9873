"""Unpacked conda packages, each kept under its archive's hash and checked before every use.

rattler never works in that folder. Each install and each build gives it a package cache of its own, made of
symbolic links. So it needs no right to write there, and none of its locks, which may reach only one node.
"""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler
from rattler.exceptions import ExtractError, IoError
from rattler.package_streaming import download_and_extract

from torchkiln.model.sources import CondaPackage
from torchkiln.store.cache import Cache
from torchkiln.store.listing import matches_listing, write_listing
from torchkiln.util.errors import FetchError
from torchkiln.util.scratch import discard

Locate = Callable[[CondaPackage], Path]


def write_package_cache(
    folder: Path, packages: Iterable[CondaPackage], locate: Locate, cache: Cache, *, shared: bool = True
) -> Path:
    """A package cache for rattler. `locate` gives a package's archive, if that has to be unpacked.

    Unless it is `shared`, its files are its own, and go with it.
    """
    folder.mkdir(parents=True)
    by_hash = {package.entry["sha256"]: package for package in packages if package.entry.get("sha256")}
    names = Counter(map(_folder_name, by_hash.values()))
    # In a cross build, packages of two architectures may have one name. rattler unpacks those in turn.
    distinct = [package for package in by_hash.values() if names[_folder_name(package)] == 1]

    def add(package: CondaPackage) -> None:
        entry, place = folder / _folder_name(package), cache.root / "unpacked" / package.entry["sha256"]
        if shared and matches_listing(place):
            entry.symlink_to(place)
        elif shared and cache.writable:
            _keep(package, locate, cache, place)
            entry.symlink_to(place)
        else:
            _unpack(package, locate(package), entry)
        _state_hash(entry, package)

    largest_first = sorted(distinct, key=lambda package: -package.entry.get("size", 0))
    with cache.writing() if cache.writable else contextlib.nullcontext():
        pool = ThreadPoolExecutor(4)
        try:
            list(pool.map(add, largest_first))
        finally:
            pool.shutdown(cancel_futures=True)
    return folder


def _folder_name(package: CondaPackage) -> str:
    return f"{package.name}-{package.version}-{package.entry['build']}"


def _state_hash(entry: Path, package: CondaPackage) -> None:
    """rattler unpacks a package again, unless the file beside its folder has a revision and its hash."""
    revision = (1).to_bytes(8, "big")
    entry.with_name(f"{entry.name}.lock").write_bytes(revision + bytes.fromhex(package.entry["sha256"]))


def _keep(package: CondaPackage, locate: Locate, cache: Cache, place: Path) -> None:
    archive = locate(package)
    with cache.lock(f"unpack-{place.name[:2]}"), cache.scratch() as scratch:
        if matches_listing(place):
            return
        _unpack(package, archive, scratch / "package")
        write_listing(scratch / "package")
        place.parent.mkdir(exist_ok=True)
        discard(place)
        (scratch / "package").rename(place)


def _unpack(package: CondaPackage, archive: Path, folder: Path) -> None:
    async def extract() -> tuple[bytes, bytes]:
        # Unlike rattler's `extract`, this lets other threads run.
        return await download_and_extract(_client(), archive.absolute().as_uri(), folder)

    try:
        digest, _ = asyncio.run(extract())
    except (ExtractError, IoError, OSError) as error:
        raise FetchError(f"Cannot unpack {archive}: {error}") from error
    if digest.hex() != package.entry["sha256"]:
        raise FetchError(f"{archive} is corrupt: it does not have the hash that its index states.")


_client = functools.cache(rattler.Client)
