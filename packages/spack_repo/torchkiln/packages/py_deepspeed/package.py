from spack.package import license
from spack_repo.torchkiln.build_systems.catalog import declare
from spack_repo.torchkiln.build_systems.recipe import DeepSpeedPackage


class PyDeepspeed(DeepSpeedPackage):
    """DeepSpeed, with its ops compiled ahead of time."""

    homepage = "https://www.deepspeed.ai"
    tree = "deepspeed"

    license("Apache-2.0")

    # fmt: off
    # Written by `nox -s generate`.
    # Of the scripts, patches and catalog, so that Spack builds again when one of them changes.
    recipe_digest = "4c118b10287efab9"
    # fmt: on
    facts = declare(__file__)
    pypi = facts["pypi"]
