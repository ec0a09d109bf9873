"""The inference kernels that choose their code by a tensor's type give PyTorch's results in each type."""

from __future__ import annotations

from typing import Any

from kiln_smoke import Context, Failure, check, relative_error, require

from .base import load_op, need_op, no_compiling
from .optimizers import gpu_precisions

SHAPE = (2, 5, 256)
EPS = 1e-5


def compare(op: Any, precision: str) -> str:
    import torch

    dtype = getattr(torch, precision)
    generator = torch.Generator().manual_seed(0)
    values, residual = torch.randn(2, *SHAPE, generator=generator).to(dtype).float()
    scale, bias = torch.randn(2, SHAPE[-1], generator=generator).to(dtype).float()

    def on_gpu(*tensors: Any) -> list[Any]:
        return [tensor.to("cuda", dtype, copy=True) for tensor in tensors]

    total = values + residual
    normed, summed = op.pre_rms_norm(*on_gpu(values, residual, scale), EPS)
    pairs = {
        "layer_norm": (
            op.layer_norm(*on_gpu(values, scale, bias), EPS),
            torch.nn.functional.layer_norm(values, SHAPE[-1:], scale, bias, EPS),
        ),
        "pre_rms_norm": (normed, total * (total.square().mean(-1, keepdim=True) + EPS).rsqrt() * scale),
        "pre_rms_norm's sum": (summed, total),
        "_vector_add": (op._vector_add(*on_gpu(values, residual), 0.5), 0.5 * values + residual),
    }
    limit, errors = max(1e-5, 2 * torch.finfo(dtype).eps), []
    for name, (found, wanted) in pairs.items():
        errors.append(relative_error(found, wanted))
        require(errors[-1] <= limit, f"{precision} {name} is off by {errors[-1]:.1%}")
    return f"{precision} within {max(errors):.1e}"


def refuses_float64(op: Any) -> str:
    import torch

    values = torch.ones(SHAPE, dtype=torch.float64, device="cuda")
    try:
        op._vector_add(values, values, 1.0)
    except RuntimeError:
        return "float64 refused"
    raise Failure("_vector_add took float64, for which it has no kernel")


@check("transformer_inference", gpu=True)
def transformer_inference(context: Context) -> str:
    need_op(context, "transformer_inference")
    precisions = gpu_precisions()
    with no_compiling():
        op = load_op("transformer_inference")
        return "; ".join([*(compare(op, precision) for precision in precisions), refuses_float64(op)])
