"""The channel as one HTML page that needs no other file."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from torchkiln.cell import Cell
from torchkiln.progress import duration
from torchkiln.publish.channel import Channel
from torchkiln.publish.metapackage import install_command
from torchkiln.publish.record import BuildRecord

# Each status, with its class in the page's style sheet.
STATUSES = {
    "run on a GPU": "gpu",
    "run": "run",
    "run under emulation": "emulated",
    "only built": "built",
    "waiting in staging": "waiting",
    "failed": "failed",
}
STAGES = {"build": "build", "audit": "audit", "smoke": "smoke test"}


@dataclass(frozen=True)
class Entry:
    """`current` is false for a base package, and for one that a later build has taken the place of."""

    record: BuildRecord
    shelf: str
    current: bool
    anchor: str

    @property
    def status(self) -> str:
        record = self.record
        if record.failed_checks:
            return "failed"
        if self.shelf == "staging":
            return "waiting in staging"
        return "only built" if record.smoke_mode == "not run" else record.smoke_mode

    @property
    def seconds(self) -> dict[str, int]:
        return {stage: self.record.seconds.get(stage, 0) for stage in STAGES}

    @property
    def started(self) -> datetime:
        return self.record.created - timedelta(seconds=self.seconds["build"])


@dataclass(frozen=True)
class Bar:
    """`start` is in seconds, on an axis that leaves out the times when nothing ran."""

    entry: Entry
    start: float

    @property
    def end(self) -> float:
        return self.start + sum(self.entry.seconds.values())


def entries_of(channel: Channel) -> list[Entry]:
    """Oldest first. A staged build is current until a later build of it is staged or selected."""
    found = [
        (record, name)
        for name, shelf in channel.shelves.items()
        for record in shelf.records()
        if not record.is_metapackage
    ]
    found.sort(key=lambda item: item[0].created)
    selected = {record.path for stack in channel.stacks().values() for record in stack}
    newest = {
        (record.cell, record.package): record.path
        for record, name in found
        if not record.base and (name == "staging" or record.path in selected)
    }
    current = selected | set(newest.values())
    return [
        Entry(record, name, record.path in current, f"package-{number}")
        for number, (record, name) in enumerate(found, 1)
    ]


def grid_of(entries: list[Entry]) -> dict[Cell, dict[str, list[Entry]]]:
    grid: dict[Cell, dict[str, list[Entry]]] = {}
    for entry in sorted(entries, key=lambda entry: entry.record.cell.id):
        if entry.current:
            grid.setdefault(entry.record.cell, {}).setdefault(entry.record.package, []).append(entry)
    return grid


def timeline_of(entries: list[Entry]) -> list[Bar]:
    bars: list[Bar] = []
    busy_until = idle = 0.0
    for entry in sorted(entries, key=lambda entry: entry.started):
        idle = max(idle, entry.started.timestamp() - busy_until)
        bars.append(Bar(entry, entry.started.timestamp() - idle))
        busy_until = max(busy_until, bars[-1].end)
    return bars


def render_report(channel: Channel, url: str) -> str:
    """`url` is where readers of the page find the channel."""
    entries = entries_of(channel)
    current = [entry for entry in entries if entry.current]
    needed = {pin for entry in current for pin in entry.record.needs}
    bars = timeline_of([entry for entry in entries if entry.current or entry.record.pin in needed])
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["duration"] = duration
    return templates.get_template("report.html").render(
        url=url,
        now=datetime.now(timezone.utc),
        statuses=STATUSES,
        stages=STAGES,
        entries=entries,
        grid=grid_of(entries),
        columns=list(dict.fromkeys(entry.record.package for entry in current)),
        counts=Counter(entry.status for entry in current),
        installable=channel.metapackages(),
        bars=bars,
        span=max([1.0, *(bar.end for bar in bars)]),
        totals={stage: sum(bar.entry.seconds[stage] for bar in bars) for stage in STAGES},
        install_command=install_command,
        stack_spec=channel.stack_spec,
    )
