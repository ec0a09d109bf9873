"""Install a wheel into a prefix whose Python need not run on this machine: install_wheel.py PREFIX WHEEL."""

import sys
import sysconfig

from installer import install
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile


def main(prefix: str, wheel: str) -> None:
    paths = sysconfig.get_paths(
        "posix_prefix", {"base": prefix, "platbase": prefix, "installed_base": prefix}
    )
    destination = SchemeDictionaryDestination(
        {**paths, "headers": paths["include"]},
        interpreter=f"{prefix}/bin/python",
        script_kind="posix",
        bytecode_optimization_levels=[0],
    )
    with WheelFile.open(wheel) as source:
        install(source, destination, {"INSTALLER": b"conda\n"})


if __name__ == "__main__":
    main(*sys.argv[1:])
