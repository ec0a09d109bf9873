"""A diagnosis, and how it is worded for a person."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """`kind` is a stable name for scripts. `evidence` is what shows the cause, such as lines of a log."""

    kind: str
    cause: str
    fix: str
    evidence: tuple[str, ...]


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    """One numbered paragraph for each finding, in the order given."""
    lines: list[str] = []
    for number, finding in enumerate(findings, start=1):
        if lines:
            lines.append("")
        lines.append(f"{number}. {finding.cause} [{finding.kind}]")
        lines += [f"   | {line}" for line in finding.evidence]
        lines.append("   Fix: " + finding.fix.replace("\n", "\n     "))
    return lines
