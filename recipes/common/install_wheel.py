"""Install a wheel into a prefix whose Python need not run on this machine: install_wheel.py PREFIX WHEEL."""

import py_compile
import sys
import sysconfig
from pathlib import Path

from installer import install
from installer.destinations import SchemeDictionaryDestination
from installer.records import RecordEntry
from installer.sources import WheelFile


class Destination(SchemeDictionaryDestination):
    """Writes nothing that depends on the folder of the build."""

    def write_file(self, scheme, path, stream, is_executable):
        entry = super().write_file(scheme, path, stream, is_executable)
        if entry.path.endswith(".py") and scheme in ("purelib", "platlib"):
            py_compile.compile(
                str(Path(self.scheme_dict[scheme], entry.path)),
                dfile=entry.path,
                invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH,
            )
        # The engine rewrites libraries and scripts afterwards, so their hashes would be wrong.
        rewritten = entry.path.endswith(".so") or scheme == "scripts"
        return RecordEntry(entry.path, None, None) if rewritten else entry


def main(prefix: str, wheel: str) -> None:
    paths = sysconfig.get_paths(
        "posix_prefix", {"base": prefix, "platbase": prefix, "installed_base": prefix}
    )
    destination = Destination(
        {**paths, "headers": paths["include"]},
        interpreter=f"{prefix}/bin/python",
        script_kind="posix",
    )
    with WheelFile.open(wheel) as source:
        install(source, destination, {"INSTALLER": b"conda\n"})


if __name__ == "__main__":
    main(*sys.argv[1:])
