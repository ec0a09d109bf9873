"""The commands env and channel."""

import shutil
from dataclasses import replace
from pathlib import Path

import click
from packaging.version import Version

from torchkiln.cli import views
from torchkiln.cli.build import packages_argument
from torchkiln.cli.options import Output, takes_request
from torchkiln.config import Request
from torchkiln.errors import RefusedError
from torchkiln.fetch.store import Store
from torchkiln.progress import Progress
from torchkiln.publish.channel import Channel
from torchkiln.publish.selection import select


@click.command()
@click.argument("prefix", type=click.Path(path_type=Path, resolve_path=True))
@packages_argument
@takes_request
def env(request: Request, output: Output, prefix: Path) -> None:
    """Make an environment from the channel, with the dependencies that its packages were tested with."""
    store, source = Store(request), Channel(request.channel_dir)
    found = select(request, source, staged=False)
    if len(found) > 1:
        cells = "".join(f"\n  {cell.id}" for cell in found)
        raise RefusedError(f"Several cells fit. Choose one with --arch, --gcc, --cuda and the like:{cells}")
    if prefix.exists() and (prefix.is_file() or any(prefix.iterdir())):
        raise RefusedError(f"{prefix} exists and is not an empty folder.")
    [(cell, records)] = found.items()
    specs = [record.pin for record in records] if request.packages else [cell.metapackage]
    specs += dict.fromkeys(pin for record in records[-1:] for pin in record.needs)
    platform = replace(
        records[0].platform, glibc=max((record.platform.glibc for record in records), key=Version)
    )
    locked = [package for record in records for package in record.environment]
    with Progress(output.progress).task(f"Install {cell.id}"):
        try:
            store.make_environment(prefix, specs, platform, locked, [source.main.folder, source.base.folder])
        except BaseException:
            shutil.rmtree(prefix, ignore_errors=True)
            raise
    output.say(f"Made {prefix}. Put {prefix / 'bin'} on PATH to use it.")
    output.document(
        {"prefix": prefix, "cell": views.cell_json(cell), "packages": [item.pin for item in records]}
    )


@click.group()
def channel() -> None:
    """Look after the channel."""


def _existing(request: Request) -> Channel:
    if not (request.channel_dir / "noarch").is_dir():
        raise RefusedError(f"{request.channel_dir} is not a channel. Name yours with --channel-dir.")
    return Channel(request.channel_dir)


@channel.command("list")
@takes_request
def list_packages(request: Request, output: Output) -> None:
    """List the packages, with how far each was tested."""
    source = _existing(request)
    found = [(name, record) for name, shelf in source.shelves.items() for record in shelf.records()]
    rows = [
        [name, record.path, "" if record.base or record.is_metapackage else record.smoke_mode]
        for name, record in found
    ]
    output.say(*views.columns(rows) or ["The channel is empty."])
    output.document({"packages": [views.record_json(record, source) for _, record in found]})


@channel.command()
@takes_request
def verify(request: Request, output: Output) -> int:
    """Check every file against the index and its build record."""
    shelves = _existing(request).shelves.values()
    problems = [problem for shelf in shelves for problem in shelf.problems()]
    count = sum(len(shelf.packages()) for shelf in shelves)
    output.say(*problems, f"{count} packages checked, {len(problems)} with a problem.")
    output.document({"checked": count, "problems": problems})
    return int(bool(problems))


COMMANDS = (env, channel)
