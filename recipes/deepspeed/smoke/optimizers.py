"""Each DeepSpeed optimizer takes the same steps as a PyTorch reference."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

from kiln_smoke import Context, Failure, check, require

from .base import device, load_op, need_cuda, need_op, no_compiling, release, trains_on_cpus
from .groups import takes_any_group
from .tensors import takes_any_tensor

# Past one CUDA chunk (65,536), then through the vector loops unrolled 8, 4 and 1 times, and a scalar tail.
SIZE = 65536 + 127
STEPS = 5
LR = 0.1  # Large, so that one wrong step stands out from bf16 rounding.
DECAY = 0.1
EPS = 1e-8
ADAM_BETAS = (0.9, 0.999)
LION_BETAS = (0.9, 0.99)

# Given fp32 weights and gradients, updates the weights in place, yielding after each step.
Reference = Callable[[Any, list[Any]], Iterator[None]]


def stepping(make_optimizer: Callable[[list[Any]], Any]) -> Reference:
    def run(weights: Any, gradients: list[Any]) -> Iterator[None]:
        optimizer = make_optimizer([weights])
        for gradient in gradients:
            weights.grad = gradient.clone()
            optimizer.step()
            yield

    return run


def adam(decoupled: bool) -> Reference:
    import torch

    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    return stepping(partial(kind, lr=LR, betas=ADAM_BETAS, eps=EPS, weight_decay=DECAY))


def lion(weights: Any, gradients: list[Any]) -> Iterator[None]:
    """Marks a weight NaN where rounding could decide the sign of its step."""
    beta1, beta2 = LION_BETAS
    momentum = weights.new_zeros(weights.shape)
    for gradient in gradients:
        direction = beta1 * momentum + (1 - beta1) * gradient
        weights.mul_(1 - LR * DECAY).sub_(LR * direction.sign())
        weights[(direction != 0) & (direction.abs() < 1e-3)] = math.nan
        momentum = beta2 * momentum + (1 - beta2) * gradient
        yield


def lamb(weights: Any, gradients: list[Any]) -> Iterator[None]:
    """As DeepSpeed defines it: bias correction scales the step, and the trust ratio is clamped."""
    beta1, beta2 = ADAM_BETAS
    mean = square = weights.new_zeros(weights.shape)
    for step, gradient in enumerate(gradients, 1):
        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * gradient**2
        update = mean / (square.sqrt() + EPS) + DECAY * weights
        trust = (weights.norm() / update.norm()).clamp(0.01, 10)
        weights.sub_(LR * math.sqrt(1 - beta2**step) / (1 - beta1**step) * trust * update)
        yield


def compare(
    make_optimizer: Callable[[list[Any]], Any],
    reference: Reference,
    place: str = "cpu",
    precision: str = "float32",
) -> str:
    import torch

    dtype = getattr(torch, precision)
    generator = torch.Generator().manual_seed(0)
    start, *noise = torch.rand(STEPS + 1, SIZE, generator=generator) * 2 - 1
    # Gradients stay away from zero, where their squares would underflow in fp16.
    gradients = [(values + 0.25 * values.sign()).to(dtype) for values in noise]
    if reference is lion:  # It steps by signs alone, and must take that of zero for zero.
        for gradient in gradients:
            gradient[::7] = 0

    expected = start.to(dtype).float().clone()
    for _ in reference(expected, [gradient.float() for gradient in gradients]):
        expected.copy_(expected.to(dtype))

    # A kernel that takes 16-bit weights for fp32 writes as far again past their end.
    memory = torch.cat([torch.ones(1), start, torch.ones(SIZE)]).to(place, dtype)
    # The CPU's vector loops must not take the weights to be aligned: a ZeRO partition need not be.
    memory = memory[1:] if place == "cpu" else memory[1:].clone()
    weights = torch.nn.Parameter(memory[:SIZE])
    with no_compiling():
        for _ in stepping(make_optimizer)(weights, [gradient.to(place) for gradient in gradients]):
            pass

    require(bool((memory[SIZE:] == 1).all()), f"{precision}: it wrote past the end of the weights")
    known = ~expected.isnan()
    require(known.sum() > 0.9 * SIZE, "the reference decides too few weights")
    error = (weights.detach().cpu().float() - expected)[known].abs().max().item()
    limit = max(2e-5, STEPS * torch.finfo(dtype).eps)
    require(
        error <= limit, f"{precision} is off by {error:.1e} after {STEPS} steps; the limit is {limit:.1e}"
    )
    return f"{precision} within {error:.1e}"


def levels_of(op: Any) -> dict[str, Any]:
    """A module for each vector unit that the op has code for, and that this CPU runs. The lowest is first."""
    modules: dict[str, Any] = {}
    for level, bind in getattr(op, "simd_binders", {}).items():
        bind(modules.setdefault(level, types.ModuleType(op.__name__)))
    return modules or {"its one level": op}


def at_each_level(name: str, compare_all: Callable[[], list[str]]) -> str:
    """A cluster's other nodes may pick other code than this one."""
    with no_compiling():
        op = load_op(name)
    results = []
    for level, module in levels_of(op).items():
        functions = {key: value for key, value in vars(module).items() if not key.startswith("__")}
        with mock.patch.dict(vars(op), functions):
            try:
                results.append(f"{level}: {', '.join(compare_all())}")
            except Failure as problem:
                raise Failure(f"{level}: {problem}") from None
    return "; ".join(results)


def cpu_precisions() -> list[str]:
    return ["float32", "float16", "bfloat16"] if release() >= (0, 4) else ["float32"]


def gpu_precisions() -> list[str]:
    import torch

    need_cuda()
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0) and release() >= (0, 4)
    return ["float32", "float16", *(["bfloat16"] if has_bf16 else [])]


def check_on_cpu(op: str, make: Callable[[list[Any]], Any], reference: Reference) -> str:
    levels = at_each_level(
        op, lambda: [compare(make, reference, precision=kind) for kind in cpu_precisions()]
    )
    return f"{levels}; {takes_any_tensor(make)}"


def check_on_gpu(make: Callable[[list[Any]], Any], reference: Reference) -> str:
    results = [compare(make, reference, "cuda", precision) for precision in gpu_precisions()]
    return "; ".join([*results, takes_any_group(make, "cuda")])


@check("cpu_adam")
def cpu_adam(context: Context) -> str:
    need_op(context, "cpu_adam")
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    make = partial(DeepSpeedCPUAdam, lr=LR, betas=ADAM_BETAS, eps=EPS, weight_decay=DECAY)

    def compare_all() -> list[str]:
        adamw = partial(make, adamw_mode=True)
        results = [f"AdamW {compare(adamw, adam(True), precision=kind)}" for kind in cpu_precisions()]
        return [*results, f"Adam {compare(partial(make, adamw_mode=False), adam(False))}"]

    results = [at_each_level("cpu_adam", compare_all), takes_any_tensor(make)]
    if trains_on_cpus() and device() == "cpu":
        results.append(f"as FusedAdam: {takes_any_group(partial(FusedAdam, lr=LR), 'cpu')}")
    return "; ".join(results)


@check("cpu_adagrad")
def cpu_adagrad(context: Context) -> str:
    need_op(context, "cpu_adagrad")
    import torch
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad

    reference = stepping(partial(torch.optim.Adagrad, lr=LR, eps=EPS, weight_decay=DECAY))
    make = partial(DeepSpeedCPUAdagrad, lr=LR, eps=EPS, weight_decay=DECAY)
    return check_on_cpu("cpu_adagrad", make, reference)


@check("cpu_lion")
def cpu_lion(context: Context) -> str:
    need_op(context, "cpu_lion")
    from deepspeed.ops.lion import DeepSpeedCPULion

    make = partial(DeepSpeedCPULion, lr=LR, betas=LION_BETAS, weight_decay=DECAY)
    return check_on_cpu("cpu_lion", make, lion)


@check("fused_adam", gpu=True)
def fused_adam(context: Context) -> str:
    need_op(context, "fused_adam")
    from deepspeed.ops.adam import FusedAdam

    make = partial(FusedAdam, lr=LR, betas=ADAM_BETAS, eps=EPS, weight_decay=DECAY, adam_w_mode=True)
    return check_on_gpu(make, adam(True))


@check("fused_lamb", gpu=True)
def fused_lamb(context: Context) -> str:
    need_op(context, "fused_lamb")
    need_cuda()
    from deepspeed.ops.lamb import FusedLamb

    # Its weights are always fp32.
    return compare(partial(FusedLamb, lr=LR, betas=ADAM_BETAS, eps=EPS, weight_decay=DECAY), lamb, "cuda")


@check("fused_lion", gpu=True)
def fused_lion(context: Context) -> str:
    need_op(context, "fused_lion")
    from deepspeed.ops.lion import FusedLion

    make = partial(FusedLion, lr=LR, betas=LION_BETAS, weight_decay=DECAY)
    return check_on_gpu(make, lion)
