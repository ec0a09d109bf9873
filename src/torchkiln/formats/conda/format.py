"""Plans, builds and installs conda packages."""

import contextlib
from pathlib import Path

from torchkiln.audit.payload import check_torch_gpu_code
from torchkiln.catalog.load import load_catalog
from torchkiln.channel import stack
from torchkiln.channel.inventory import Inventory
from torchkiln.channel.selection import select
from torchkiln.formats.channel_format import ChannelFormat
from torchkiln.formats.conda.engine import resolve_engine, run_engine
from torchkiln.formats.conda.environment import install
from torchkiln.formats.conda.installers import install_lines
from torchkiln.formats.format import OnLine
from torchkiln.formats.wheel.overlay import bundled_pip, install_wheels
from torchkiln.model.cell import TORCH
from torchkiln.model.checks import Check
from torchkiln.model.record import BuildRecord
from torchkiln.model.request import shown_channel
from torchkiln.model.sources import CondaPackage
from torchkiln.plan.choice import Choice
from torchkiln.plan.facts import names_torch
from torchkiln.plan.jobs import Job, in_order
from torchkiln.plan.notes import notes_on
from torchkiln.plan.plan import Origin, Plan, Step
from torchkiln.plan.select import choose
from torchkiln.plan.supply import resolver_for
from torchkiln.solve.conda import write_channel
from torchkiln.solve.reasons import reason_for
from torchkiln.store.trees import refuse_unused
from torchkiln.store.unpacked import write_package_cache
from torchkiln.util.errors import RefusedError, SolveError

_FOR_A_DEPENDENCY = (
    "If that is a dependency of your extension, --format wheel takes it from PyPI, and --requires NAME=SPEC "
    "gives it another range. If it is an extension too, name it as pypi:NAME or ./FOLDER."
)


class CondaFormat(ChannelFormat):
    """Conda packages, which a cell's metapackage selects."""

    name = "conda"

    def plan(self, choice: Choice) -> Plan:
        resolver = resolver_for(choice, self.store)
        try:
            jobs = in_order([resolver.resolve(name) for name in choice.versions])
        except SolveError as error:
            reason = f"The conda mirror lacks what {choice.cell.id} needs. {reason_for(self.store, error)}"
            if any(release.requires for release in choice.releases.values()) or choice.request.requires:
                reason += f"\n{_FOR_A_DEPENDENCY}"
            raise RefusedError(reason) from error
        refuse_unused(choice.request, (tree for job in jobs for tree in job.package.trees))

        origin: Origin = (
            "channels" if choice.prebuilt and choice.prebuilt.origin == "channels" else "conda-forge"
        )
        steps = {}
        for job in jobs:
            for item in job.environment:
                if item.name == TORCH:
                    steps[item.name] = Step(item.name, item.version, item.entry["build"], "reuse", origin)
            steps[job.package.name] = self.step(job)
        notes = (*_notes(choice, steps), *notes_on(choice, choice.versions))
        notes += tuple(note for job in jobs for note in job.patching.notes)
        return Plan(choice, tuple(steps.values()), resolve_engine(self.store, choice.request.builder), notes)

    def run_recipe(self, job: Job, plan: Plan, work: Path, log: Path, on_line: OnLine) -> None:
        self.write_packages(job, work)
        run_engine(self.store, plan.engine, work, job.platform, log, on_line)

    def write_packages(self, job: Job, work: Path) -> None:
        """A channel that has just the packages which were planned, and a package cache with them unpacked."""
        downloader, locked = self.store.downloader, [*job.build_tools, *job.environment]
        located = [self.channel.locate(need.path) for need in job.needs]
        own = {item.path: file for item, file in located}
        packages = [*locked, *(item for item, _ in located)]
        downloader.get_all(item.source for item in locked)

        def verified(item: CondaPackage) -> Path:
            return own.get(item.path) or downloader.get(item.source)

        write_channel(
            work / "channel", packages, lambda item: own.get(item.path) or downloader.place(item.source)
        )
        write_package_cache(work / "rattler/pkgs", packages, verified, self.store.cache)

    def install(self, record: BuildRecord, prefix: Path, *, gpu: bool = False) -> Path:
        """A package whose GPU checks need a PyTorch that it does not depend on joins another package's."""
        members, platform = [record], record.platform
        recipe = load_catalog(self.request.recipes).get(record.package)
        if gpu and recipe and recipe.traits.checks_need_torch and (other := self._with_torch(record)):
            members, platform = [record, other], other.platform
        pins = [*(member.pin for member in members), *members[-1].needs]
        locked = {package.path: package for member in members for package in member.environment}
        shelves = [shelf.folder for shelf in self.channel.shelves.values()]
        self.store.make_environment(prefix, pins, platform, list(locked.values()), shelves)
        return prefix

    def offer(self, job: Job, record: BuildRecord) -> None:
        if self.channel.main.has(record.path):
            self.channel.select([record])

    def held(self, *, staged: bool) -> list[list[BuildRecord]]:
        return list(select(self.request, self.channel, staged=staged).values())

    def make_environment(self, records: list[BuildRecord], prefix: Path, scratch: Path) -> None:
        install(records, self.store, self.channel, prefix, scratch / "pkgs")
        # The tests ran without pip, whose conda package would bring a setuptools that nothing declares.
        site = prefix / f"lib/python{records[0].cell.python}/site-packages"
        if not (site / "pip").exists():
            install_wheels(prefix, site, bundled_pip(site))

    def audit(self, job: Job, record: BuildRecord, environment: Path, scratch: Path) -> list[Check]:
        checks = super().audit(job, record, environment, scratch)
        on_a_torch = job.package.is_extension and record.cell.cuda
        return [*checks, check_torch_gpu_code(record.cell, environment)] if on_a_torch else checks

    def gpu_test_command(self, plan: Plan) -> str:
        return "nox -s smoke-gpu"

    def install_commands(self, plan: Plan) -> dict[str, str]:
        torch, channel = plan.choice.prebuilt, self.channel
        further = plan.choice.request.channels if torch and torch.origin == "channels" else ()
        others = [step.package for step in plan.steps if step.origin == "conda-forge"]
        spec = channel.stack_spec(plan.cell)
        return install_lines(plan.cell, channel.folder, spec, list(map(shown_channel, further)), others)

    def notes_on_result(self, plan: Plan, inventory: Inventory) -> list[str]:
        return stack.left_out(inventory, plan.cell)

    def _with_torch(self, record: BuildRecord) -> BuildRecord | None:
        whole = self.request.model_copy(update={"packages": ()})
        others = select(whole, self.channel, staged=True)[record.cell]
        return next((other for other in others if other.brings_torch), None)

    def on_own_torch(self, choice: Choice) -> Plan | None:
        """The plan on a PyTorch that our channel holds up to date, which comes before any prebuilt one."""
        from_a_registry = choice.prebuilt and choice.prebuilt.origin in ("conda-forge", "debian", "pypi")
        if not from_a_registry or len(choice.versions) < 2 or self.request.format == "wheel":
            return None
        cells = {record.cell for record in self.channel.main.records() if record.package == TORCH}
        packages = (*(choice.request.packages or choice.catalog.defaults), TORCH)
        with contextlib.suppress(RefusedError):
            if (
                cells
                and (own := choose(choice.request.model_copy(update={"packages": packages}), self.store)).cell
                in cells
            ):
                plan = self.plan(own)
                if any(step.package == TORCH and step.origin == "channel" for step in plan.steps):
                    return plan
        return None


def _notes(choice: Choice, steps: dict[str, Step]) -> tuple[str, ...]:
    cell = choice.cell
    if choice.prebuilt and choice.prebuilt.origin == "debian":
        return (
            f"This is the quick route, on Debian's PyTorch {cell.torch}: "
            f"it has no CUDA and needs glibc {cell.glibc}.",
            "A RHEL cluster needs PyTorch from source, which takes hours: "
            f"nox -s build-{cell.arch} -- {' '.join([TORCH, *choice.catalog.defaults])} "
            "--glibc 2.17 --cuda 12.4 --gpu-arch 7.0",
        )
    unasked = choice.builds_torch and not names_torch(choice.request, choice.catalog)
    if unasked and steps[TORCH].action == "build":
        return (f"No prebuilt PyTorch fits this request, so PyTorch {cell.torch} is built from source.",)
    return ()
