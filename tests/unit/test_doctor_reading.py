"""How the doctor reads folders, variables and the answers of programs."""

from pathlib import Path

import pytest

from torchkiln.diagnose.doctor.environment import Package, active_prefix, installed
from torchkiln.diagnose.doctor.machine import Scheduler, read_scheduler
from torchkiln.diagnose.doctor.shell import Answer, Shell
from torchkiln.diagnose.doctor.tools import Driver, Gpu, read_compiler, read_driver


def install(site, name, version, files=()):
    for path, text in {
        f"{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n",
        **dict(files),
    }.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


def packages(*sites):
    return {module: package for module, (package, _) in installed(list(map(str, sites))).items()}


def shell_with(folder, *programs, **variables):
    for name in programs:
        (folder / name).touch(mode=0o755)
    return Shell({"PATH": str(folder), **variables}, 1)


def test_packages_are_read_without_importing_them(tmp_path):
    record = "installed_ops={'cpu_adam': '1', 'fused_adam': False}\n"
    record += "torch_info={'version': '2.3', 'cuda_version': '0.0'}\n"
    install(tmp_path, "DeepSpeed", "0.14.2+abc", {"deepspeed/git_version_info_installed.py": record})
    install(
        tmp_path,
        "torch",
        "2.1.0a0+git",
        {"torch/version.py": "cuda: Optional[str] = '12.1'\n", "torch/lib/libc10.so": "cut"},
    )
    install(tmp_path, "cupy_cuda102", "9.6.0")
    install(tmp_path, "torchvision", "0.18.1")
    install(tmp_path / "later", "torch", "1.7.1")
    (tmp_path / "empty-1.dist-info").mkdir()
    assert packages(tmp_path, tmp_path / "later") == {
        "torch": Package("torch", "2.1.0", cuda="12.1"),
        "deepspeed": Package(
            "deepspeed", "0.14.2", built_for_torch="2.3", ops={"cpu_adam": True, "fused_adam": False}
        ),
        "cupy": Package("cupy-cuda102", "9.6.0", cuda="10"),
    }


@pytest.mark.parametrize(
    ("record", "ops"),
    [
        (
            "installed_ops={'cpu_adam': False}\ntorch_info={'version': '1.7', 'cuda_version': '10.2'}",
            {"cpu_adam": False},
        ),
        ("installed_ops={'cpu_ad", {}),
    ],
)
def test_a_deepspeed_without_prebuilt_ops_is_tied_to_no_torch(tmp_path, record, ops):
    install(tmp_path, "deepspeed", "0.14.2", {"deepspeed/git_version_info_installed.py": record})
    assert packages(tmp_path) == {"deepspeed": Package("deepspeed", "0.14.2", ops=ops)}


@pytest.mark.parametrize(
    ("path", "active"), [("/venv/bin:/conda/bin", "/venv"), ("/conda/bin:/venv/bin", "/conda")]
)
def test_of_two_active_environments_the_first_on_path_counts(path, active):
    assert active_prefix(Shell({"PATH": path, "VIRTUAL_ENV": "/venv", "CONDA_PREFIX": "/conda"}, 1)) == Path(
        active
    )


def test_the_scheduler_of_this_job_counts_first(tmp_path):
    assert read_scheduler(shell_with(tmp_path)) is None
    assert read_scheduler(shell_with(tmp_path, "sbatch")) == Scheduler("Slurm", None)
    assert read_scheduler(shell_with(tmp_path, LSB_JOBID="7")) == Scheduler("LSF", "7")


@pytest.mark.parametrize(
    ("answer", "arch"), [(Answer("7.0\n7.0\n"), "7.0"), (Answer(error="not a valid field"), None)]
)
def test_gpus_are_listed_by_old_and_new_drivers(tmp_path, monkeypatch, answer, arch):
    listing = Answer("470.57.02, Tesla V100-SXM2-16GB\n" * 2)
    monkeypatch.setattr(Shell, "ask", lambda _, *command: answer if "compute_cap" in command[1] else listing)
    assert read_driver(shell_with(tmp_path, "nvidia-smi")) == Driver(
        "470.57.02", (Gpu("Tesla V100-SXM2-16GB", arch),) * 2
    )


def test_clang_is_not_taken_for_the_gcc_that_it_imitates(tmp_path, monkeypatch):
    macros = "#define __GNUC__ 4\n#define __GNUC_MINOR__ 2\n#define __GNUC_PATCHLEVEL__ 1\n"
    shell = shell_with(tmp_path, "ccache", CXX="ccache c++")
    monkeypatch.setattr(Shell, "ask", lambda *_: Answer(macros))
    assert read_compiler(shell, "CXX", "c++").gcc == "4.2.1"
    monkeypatch.setattr(Shell, "ask", lambda *_: Answer(macros + "#define __clang__ 1\n"))
    assert read_compiler(shell, "CXX", "c++").gcc is None
