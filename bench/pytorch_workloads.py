"""Runs in the environment under test, and answers each line of its input with a line of JSON.

`time NAME` gets the seconds of one call of that workload, and `profile NAME` its profile.
"""

import functools
import json
import statistics
import sys
import timeit
from collections.abc import Callable

import torch

Step = Callable[[], object]
TURN_SECONDS = 0.08


def matmul() -> Step:
    left, right = torch.randn(2, 1024, 1024)
    return lambda: left @ right


def elementwise() -> Step:
    """The tensors fit in the CPU's cache, so that the kernels are timed and not the memory."""
    left, right = torch.randn(2, 100_000)
    return lambda: torch.nn.functional.gelu((left * right + left).tanh()).exp().sigmoid().sqrt() / right


def convolution() -> Step:
    images, filters = torch.randn(8, 64, 56, 56), torch.randn(64, 64, 3, 3)
    return lambda: torch.conv2d(images, filters, padding=1)


def transformer() -> Step:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, tokens = torch.nn.TransformerEncoder(layer, 2), torch.randn(8, 128, 256)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(tokens), tokens).backward()
        optimizer.step()

    return step


@functools.cache
def warm(workload: Callable[[], Step]) -> Step:
    torch.manual_seed(0)
    step = workload()
    step()
    return step


def seconds(step: Step) -> float:
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        times.append(timeit.timeit(step, number=1))
    return statistics.median(times)


def profile(step: Step) -> str:
    with torch.profiler.profile() as profiler:
        for _ in range(10):
            step()
    return profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=8)


if __name__ == "__main__":
    workloads = {each.__name__: each for each in (matmul, elementwise, convolution, transformer)}
    actions = {"time": seconds, "profile": profile}
    for action, name in map(str.split, sys.stdin):
        print(json.dumps(actions[action](warm(workloads[name]))), flush=True)
