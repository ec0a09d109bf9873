import platform
from pathlib import Path

from spack.package import depends_on, license, resource, variant
from spack_repo.torchkiln.build_systems.catalog import declare
from spack_repo.torchkiln.build_systems.recipe import PythonRecipePackage
from spack_repo.torchkiln.build_systems.scripts import git_url


class PyTorch(PythonRecipePackage):
    """PyTorch with OpenBLAS, OpenMP and gloo, and with VSX kernels on POWER."""

    homepage = "https://pytorch.org"
    recipes = ("pytorch",)
    tree = "pytorch"
    programs = {"cmake": "cmake", "protoc": "protobuf"}

    license("BSD-3-Clause")

    variant("nccl", default=True, when="+cuda", description="Use NCCL")
    variant("cudnn", default=False, when="+cuda", description="Use cuDNN")
    variant("attention", default=True, when="+cuda", description="Flash and memory-efficient attention")

    # fmt: off
    # Written by `nox -s generate`.
    # Of the scripts, patches and catalog, so that Spack builds again when one of them changes.
    recipe_digest = "310eeea8490ef8d9"
    # fmt: on
    facts = declare(__file__)

    # The generated headers accept FlatBuffers 23.3.3 alone, which Spack lacks.
    resource(
        name="flatbuffers",
        git=git_url("google/flatbuffers"),
        commit="01834de25e4bf3975a9a00e816292b1ad0fe184b",
        destination="third_party/flatbuffers",
        placement={"include": "include"},
    )

    depends_on("cmake@3.31", type="build")
    # spack-packages 2026.03 renamed this release.
    depends_on("protobuf@3.21.12,21.12", type="build")
    depends_on("py-pyyaml", type="build")
    depends_on("universal-ctags", type="build")
    depends_on("py-numpy", type=("build", "run"))
    depends_on("openblas threads=openmp")
    depends_on("nccl+cuda", when="+nccl")
    depends_on("cudnn@8.5:9", when="+cudnn")
    for _gpu in PythonRecipePackage.cuda_arch_values:
        depends_on(f"nccl cuda_arch={_gpu}", when=f"+nccl cuda_arch={_gpu}")
    # cuDNN 9.11 dropped the GPUs before Turing.
    for _gpu in ("50", "52", "53", "60", "61", "62", "70", "72"):
        depends_on("cudnn@:9.10", when=f"+cudnn cuda_arch={_gpu}")

    def recipe_variables(self):
        features = [*self.facts["cpu_features"][platform.machine()]]
        features += [name for name in ("cuda", "cudnn", "nccl") if self.spec.satisfies(f"+{name}")]
        if self.spec.satisfies("+attention"):
            gpus = [int(gpu.rstrip("af")) for gpu in self.spec.variants["cuda_arch"].value]
            oldest = {"attention": 50, "flash": 80}
            features += [kind for kind in oldest if any(oldest[kind] <= gpu <= 90 for gpu in gpus)]
        # A checkout of the user's has a third_party of its own.
        own = "dev_path" in self.spec.variants
        parts = [
            part
            for part, feature, always in self.facts["parts"][str(self.version)]
            if feature in (None, *features) and (always or not own)
        ]
        return {
            **super().recipe_variables(),
            "PYTORCH_BUILD_VERSION": self.version,
            "KILN_FEATURES": " ".join(features),
            "KILN_UNITY_BUILD": "0" if own else "1",
            "KILN_PARTS": " ".join(parts),
        }

    def lent_folders(self):
        site = f"lib/python{self.spec['python'].version.up_to(2)}/site-packages"
        numpy = next(Path(self.spec["py-numpy"].prefix).glob("lib*/python*/site-packages/numpy"))
        names = ["openblas", *(name for name in ("nccl", "cudnn") if self.spec.satisfies(f"+{name}"))]
        folders = [(f"{site}/numpy", numpy)]
        for prefix in (Path(self.spec[name].prefix) for name in names):
            folders += [("include", prefix / "include"), ("lib", prefix / "lib"), ("lib", prefix / "lib64")]
        return folders
