from spack.package import license
from spack_repo.torchkiln.build_systems.catalog import declare
from spack_repo.torchkiln.build_systems.recipe import DeepSpeedPackage
from spack_repo.torchkiln.build_systems.scripts import git_url


class PyDeeperspeed(DeepSpeedPackage):
    """EleutherAI's fork of DeepSpeed, with its ops compiled ahead of time. It is imported as deepspeed."""

    homepage = "https://github.com/EleutherAI/DeeperSpeed"
    tree = "deeperspeed"

    license("Apache-2.0")

    # fmt: off
    # Written by `nox -s generate`.
    # Of the scripts, patches and catalog, so that Spack builds again when one of them changes.
    recipe_digest = "95e2484248cd18d8"
    # fmt: on
    facts = declare(__file__)
    git = git_url(facts["git"])
