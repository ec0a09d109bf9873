"""Taking turns in a folder that several users change from several nodes."""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from torchkiln.errors import KilnError

_THREAD_LOCKS: dict[Path, threading.Lock] = {}


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """Hold a lock that the kernel frees if this process dies.

    It is a POSIX lock, because flock() reaches only one node on GPFS. Those do not keep threads apart.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    with _THREAD_LOCKS.setdefault(file.resolve(), threading.Lock()), file.open("ab") as stream:
        while True:
            try:
                # A blocking call would take two threads that wait for different files for a deadlock.
                fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise KilnError(
                        f"Cannot lock {file}: {error.strerror}. "
                        "Its file system must support locks: Lustre needs the mount option flock."
                    ) from error
            time.sleep(0.05)
        yield


@contextlib.contextmanager
def permissions_of(folder: Path) -> Iterator[None]:
    """Give new files the permissions that the folder gives its group and others, whatever the umask."""
    folder.mkdir(parents=True, exist_ok=True)
    before = os.umask(0o077 & ~folder.stat().st_mode | 0o002)
    try:
        yield
    finally:
        os.umask(before)
