"""CPU time of building DeepSpeed with six ops: cold, again, with one file patched, and upstream's way."""

import shutil
import uuid
from dataclasses import replace
from pathlib import Path

from harness import Kiln, Target, profile

from torchkiln.catalog.load import load_catalog
from torchkiln.solve.inputs import Store
from torchkiln.store.trees import Tree

OPS = ("async_io", "cpu_adam", "cpu_lion", "fused_adam", "fused_lamb", "transformer")
OPTIONS = {"arch": "x86_64", "gcc": "11", "cuda": "11.8", "gpu_arch": "8.0", "ops": ",".join(OPS)}
COLD = Target("DeepSpeed with six ops, cold, against its own setup.py", 0.3)
MEMORY = Target("peak memory of a DeepSpeed compile job", 4, unit=" GB")
UNCHANGED = Target("a run with nothing changed, against the cold run", 1, unit="%")
PATCHED = Target("a patch to one .cpp file of DeepSpeed, against the cold run", 35, unit="%")
OVERHEAD = Target("our overhead with a warm compiler cache, against rattler-build alone", 5, unit="%")
TARGETS = (COLD, MEMORY, UNCHANGED, PATCHED, OVERHEAD)

# It changes the code, so the compiler cache cannot serve it.
_PATCH = """\
--- a/csrc/adam/cpu_adam_impl.cpp
+++ b/csrc/adam/cpu_adam_impl.cpp
@@ -1,3 +1,3 @@
 {
-    s_optimizers.erase(optimizer_id);
+    s_optimizers.erase(optimizer_id), puts("patched");
\x20
"""
_UPSTREAM = """\
import os, subprocess, sys

os.environ["CCACHE_DISABLE"] = "1"
for op in os.environ["KILN_OPS"].split():
    os.environ["DS_BUILD_" + op.replace("async_io", "aio").upper()] = "1"
subprocess.run([sys.executable, "setup.py", "bdist_wheel"], check=True)
print(sum(os.times()[2:4]), file=open(os.environ["KILN_WORK"] + "/seconds", "w"))
"""


def upstream_seconds(kiln: Kiln) -> float:
    """Of setup.py alone, on the release as it is published, in our recipe's environment."""

    def unpatched(recipe: Path) -> None:
        shutil.rmtree(tree := recipe.parent / "sources/deepspeed")
        Tree("deepspeed", load_catalog()["deepspeed"].release("0.14.2").source.place).unpack(
            Store(kiln.request).downloader, tree
        )
        (recipe / "run_setup.py").write_text(_UPSTREAM, encoding="utf-8")
        (recipe / "builder.sh").write_text('offline() { "$@"; }\n', encoding="utf-8")

    work = kiln.run_recipe(unpatched)
    built = {file.name.partition("_op.")[0] for file in work.glob("out/bld/*/work/build/lib*/**/*.so")}
    if built != set(OPS):
        raise SystemExit(f"error: upstream's setup.py built {sorted(built)}, and not the six ops")
    seconds = float((work / "seconds").read_bytes())
    shutil.rmtree(work)
    return seconds


def run(scratch: Path, _: Path) -> None:
    """In channels of its own, which lack DeepSpeed."""
    kiln = Kiln(scratch / "channel", ("deepspeed=0.14.2",), OPTIONS)
    # So that no timed run downloads, unpacks or builds anything else.
    kiln("fetch")
    for step in ("probe", "hjson-py"):
        kiln("build", "--step", step)
    second = replace(kiln, channel=shutil.copytree(kiln.channel, scratch / "second"))
    upstream = upstream_seconds(kiln)

    own_cache = {"CCACHE_NAMESPACE": uuid.uuid4().hex}
    cold, stages = kiln("build", **own_cache)
    ours = cold.seconds - stages["smoke"]
    COLD.report(ours / upstream, f"{ours:.0f} s against {upstream:.0f} s; {profile(stages)}")
    MEMORY.report(cold.mib * 2**20 / 1e9, "the largest process of the cold run")

    again, stages = kiln("build", **own_cache)
    UNCHANGED.report(100 * again.seconds / cold.seconds, profile(stages))

    (patch := scratch / "bench.patch").write_text(_PATCH, encoding="utf-8")
    patched, stages = kiln("build", f"--patch=deepspeed={patch}", **own_cache)
    PATCHED.report(100 * patched.seconds / cold.seconds, profile(stages))

    warm, stages = second("build", **own_cache)
    # The smoke tests run in that environment.
    extra = warm.seconds - stages["engine"] - stages["environment"] - stages["smoke"]
    OVERHEAD.report(100 * extra / stages["engine"], profile(stages))
