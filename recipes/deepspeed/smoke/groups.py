"""A fused optimizer steps each parameter of a group as it steps that one alone, which has its own check."""

from __future__ import annotations

import copy
from typing import Any

from kiln_smoke import require

from .base import no_compiling, release
from .tensors import MakeOptimizer

SHAPE = (4, 3, 5, 5)
STEPS = 4


def weights_on(device: str, shape: tuple[int, ...] = SHAPE, precision: str = "float32") -> Any:
    """The gradient is exact in fp16."""
    import torch

    values = torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape)
    weights = torch.nn.Parameter(values.to(device, getattr(torch, precision)))
    weights.grad = (7 * values).cos().half().to(device, weights.dtype)
    return weights


def groups_on(device: str) -> dict[str, list[Any]]:
    """The first weights of each are to be compared."""
    import torch

    last, strided, narrow = (weights_on(device) for _ in range(3))
    last.data = last.data.contiguous(memory_format=torch.channels_last)
    strided.data = strided.data.repeat_interleave(2, 3)[..., ::2]
    narrow.grad.data = narrow.grad.data.half()
    groups = {
        "beside empty weights": [weights_on(device), weights_on(device, (0,))],
        "with channels last": [last],
        "with gaps": [strided],
        "with an fp16 gradient": [narrow],
    }
    # On a CPU, the earlier releases refuse any weights but fp32.
    if device != "cpu" or release() >= (0, 16, 5):
        groups["beside fp16 weights"] = [weights_on(device), weights_on(device, precision="float16")]
    return groups


def run(make: MakeOptimizer, group: list[Any], steps: int = STEPS) -> Any:
    optimizer = make(group)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def beside_idle_weights(make: MakeOptimizer, device: str) -> Any:
    """As an expert that got no token."""
    weights, idle = weights_on(device), weights_on(device)
    optimizer = run(make, [weights, idle], STEPS - 1)
    idle.grad = None
    optimizer.step()
    return weights


def from_upstreams_checkpoint(make: MakeOptimizer, device: str) -> Any:
    """That has a count of steps only for the last weights of a group."""
    group = [weights_on(device), weights_on(device)]
    saved = copy.deepcopy(run(make, group, STEPS - 1).state_dict())
    if release() >= (0, 4):
        saved["state"][0]["step"] = 0
    optimizer = make(group)
    optimizer.load_state_dict(saved)
    optimizer.step()
    return group[0]


def takes_any_group(make: MakeOptimizer, device: str) -> str:
    wanted, found = weights_on(device), {}
    with no_compiling():
        run(make, [wanted])
        for name, group in groups_on(device).items():
            run(make, group)
            found[name] = group[0]
        found["beside idle weights"] = beside_idle_weights(make, device)
        found["from upstream's checkpoint"] = from_upstreams_checkpoint(make, device)
    gaps = {name: (weights - wanted).abs().max().item() for name, weights in found.items()}
    wrong = [f"{name} by {gap:.1e}" for name, gap in gaps.items() if not gap <= 1e-5]
    require(not wrong, f"weights are off {', '.join(wrong)}")
    return f"{len(found)} kinds of group"
