"""Plays a ninja build through on more cores than this machine has, from the seconds of each step."""

import heapq
import re
from collections import defaultdict
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path

_BUILD = re.compile(r"^build ((?:\$.|[^:$\n])+): (\S+)(.*)", re.MULTILINE)
_PATH = re.compile(r"(?:\$.|[^\s|$])+")


@dataclass(frozen=True)
class Outcome:
    """`chain` has the steps that decided the wait, with their seconds: each began when the last ended."""

    seconds: float
    chain: list[tuple[str, float]]


class Graph:
    """The steps that `goal` needs. A step is known by its first output."""

    def __init__(self, build: Path, goal: str) -> None:
        text = (build / "build.ninja").read_text(encoding="utf-8")
        rows = [(_PATH.findall(made), rule, _PATH.findall(used)) for made, rule, used in _BUILD.findall(text)]
        step_of = {output: made[0] for made, _, _ in rows for output in made}
        needs = {made[0]: {step_of[file] for file in used if file in step_of} for made, _, used in rows}
        self._phony = {made[0] for made, rule, _ in rows if rule == "phony"}
        # Of the ready steps, ninja starts the one with the most commands between it and the goal.
        depths = {goal: 0}
        for step in reversed(list(TopologicalSorter(needs).static_order())):
            for earlier in needs[step] if step in depths else ():
                depths[earlier] = max(depths.get(earlier, 0), depths[step] + (step not in self._phony))
        self._needs = {step: earlier for step, earlier in needs.items() if step in depths}
        self._rank = {step: (-depths[step], number) for number, step in enumerate(self._needs)}
        # Each line has a step's start and end in milliseconds, a time, and an output.
        lines = (build / ".ninja_log").read_text(encoding="utf-8").splitlines()[1:]
        self.logged = {
            output: (int(end) - int(start)) / 1000
            for start, end, _, output, _ in (line.split("\t") for line in lines)
            if output in self._needs
        }

    def run(self, seconds: dict[str, float], cores: int) -> Outcome:
        """A step that `seconds` lacks takes as long as ninja's log says."""
        cost = defaultdict(float, self.logged | seconds)
        order = TopologicalSorter(self._needs)
        order.prepare()
        ready: list[tuple[tuple[int, int], str]] = []
        running: list[tuple[float, str]] = []
        now, last, after = 0.0, "", {}
        while order.is_active():
            for step in order.get_ready():
                heapq.heappush(ready, (self._rank[step], step))
            while ready and len(running) < cores:
                _, step = heapq.heappop(ready)
                after[step] = last
                heapq.heappush(running, (now + cost[step], step))
            now, last = heapq.heappop(running)
            order.done(last)
        chain = []
        while last:
            chain.append((last, cost[last]))
            last = after[last]
        return Outcome(now, chain[::-1])
