"""DeepSpeed's own Python code, as on a GPU node. An op that is not installed has a stand-in."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from kiln_checks.deepspeed.base import release

from .deepspeed_ops import OPS
from .scene import RIGHT, Scene, module_of


@cache
def install():
    """Import DeepSpeed as a build for CUDA that has these ops."""
    folder = Path(importlib.util.find_spec("deepspeed").origin).parent
    for module, functions in OPS.values():
        if not any(folder.glob(f"ops/{module.replace('.', '/')}.*.so")):
            sys.modules[f"deepspeed.ops.{module}"] = module_of(module, functions)
    # 0.12.4 recurses for ever on this variable, and takes CUDA without it.
    if not (version := importlib.metadata.version("deepspeed")).startswith("0.12."):
        os.environ["DS_ACCELERATOR"] = "cuda"
    torch.version.cuda = "12.4"
    # Each CPU optimizer that is made asks, which takes a second.
    cpuinfo = importlib.import_module("cpuinfo")
    cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)
    built = {
        "version": version,
        "git_hash": "unknown",
        "git_branch": "unknown",
        "accelerator_name": "cuda",
        "installed_ops": defaultdict(bool, dict.fromkeys(OPS, True)),
        "compatible_ops": defaultdict(bool),
        "torch_info": {
            "version": ".".join(torch.__version__.split(".")[:2]),
            "cuda_version": torch.version.cuda,
            "nccl_version": "2.21",
            "bf16_support": True,
        },
    }
    sys.modules["deepspeed.git_version_info_installed"] = module_of("built", built)
    importlib.import_module("deepspeed")


def fault(name, complaint, op, function, instead, since=(0, 3), until=(1, 0)):
    """`instead` is given the op's function and its arguments."""

    def change():
        module = importlib.import_module(f"deepspeed.ops.{OPS[op][0]}")
        return mock.patch.object(module, function, partial(instead, getattr(module, function)))

    return Scene(name, complaint, change, lambda: since <= release()[:2] <= until)


def argument_is(position, change):
    return lambda real, *args: real(*args[:position], change(args[position]), *args[position + 1 :])


def skipping(dtype):
    return lambda real, chunk, flag, lists, *rest: (
        lists[1][0].dtype == dtype or real(chunk, flag, lists, *rest)
    )


def first_chunk_only(real, chunk, flag, lists, *rest):
    return real(chunk, flag, [[tensor[:chunk] for tensor in tensors] for tensors in lists], *rest)


def given_as_they_are(mend=lambda lists: lists):
    """Upstream's way to call a multi-tensor op."""

    def launch(op, chunk, flag, lists, *rest):
        op(chunk, flag, mend(lists), *rest)

    return lambda: mock.patch("deepspeed.ops.adam.operands.launch", launch)


def without_empty(lists):
    return [[tensor for tensor in tensors if tensor.numel()] for tensors in lists]


GROUP_FAULTS = [
    Scene("is given an empty tensor", "beside empty weights", given_as_they_are()),
    Scene("is given two layouts", "channels last", given_as_they_are(without_empty)),
]


def wrong_gradient(position):
    def instead(real, *args):
        gradients = real(*args)
        gradients[position] *= 1.05
        return gradients

    return instead


def zero_optimizer():
    return importlib.import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer


def truncated_weights(dtype):
    """ZeRO's copy of the fp32 weights to the model loses its last four bits."""

    def change():
        zero = zero_optimizer()

        def step(self, *args, real=zero.step):
            real(self, *args)
            for flat in self.bit16_groups_flat:
                if flat.dtype == dtype:
                    flat.data.view(torch.int16).bitwise_and_(-16)

        return mock.patch.object(zero, "step", step)

    return change


def starting_with_an_empty_step():
    """What the ZeRO of 0.12.4 does, for a run on a later release."""
    zero = zero_optimizer()

    def initialize(self, real=zero.initialize_optimizer_states):
        real(self)
        self.optimizer.step()

    return mock.patch.object(zero, "initialize_optimizer_states", initialize)


def up_for_zero(real, chunk, flag, lists, lr, *rest):
    real(chunk, flag, lists, lr, *rest)
    for gradient, weights in zip(*lists[:2], strict=True):
        weights += lr * (gradient == 0)


def unwritten_for(dtype):
    """An inference op that launches nothing returns its first argument, or memory like it."""

    def instead(real, values, *rest):
        results = real(values.clone(), *rest)
        if values.dtype != dtype:
            return results
        return [values] * len(results) if isinstance(results, list) else values

    return instead


def losing_the_residual(real, values, *rest):
    return real(values, *rest)[0], values


def after_0_3():
    return release() >= (0, 4)


ADAM, LION = ("fused_adam", "multi_tensor_adam"), ("fused_lion", "multi_tensor_lion")
INFERENCE = "transformer_inference"
AWAY = "away from plain PyTorch"
# In the order in which the op returns them.
GRADIENTS = [
    *("input", "attn_qkvw", "attn_qkvb", "attn_ow", "attn_ob", "attn_nw", "attn_nb"),
    *("inter_w", "inter_b", "output_w", "output_b", "norm_w", "norm_b"),
]
FAULTS = {
    "fused_adam": [
        fault("does not correct the bias", "float32 is off", *ADAM, argument_is(9, lambda _: 0)),
        fault("stops after one chunk", "float32 is off", *ADAM, first_chunk_only),
        fault("launches nothing for fp16", "float16 is off", *ADAM, skipping(torch.float16)),
        fault("launches nothing for bf16", "bfloat16 is off", *ADAM, skipping(torch.bfloat16), since=(0, 4)),
        *GROUP_FAULTS,
    ],
    "fused_lamb": [
        fault("has no trust ratio", "float32 is off", "fused_lamb", "lamb", argument_is(8, lambda _: 0.01)),
        fault("does not decay", "float32 is off", "fused_lamb", "lamb", argument_is(15, lambda _: 0)),
    ],
    "fused_lion": [
        fault("does not decay", "float32 is off", *LION, argument_is(7, lambda _: 0)),
        fault("launches nothing for bf16", "bfloat16 is off", *LION, skipping(torch.bfloat16)),
        fault("steps without a gradient", "float32 is off", *LION, up_for_zero),
        *GROUP_FAULTS,
    ],
    "transformer_inference": [
        *(
            fault(
                f"{name} launches nothing for bf16",
                f"^bfloat16 {name} is off",
                INFERENCE,
                name,
                unwritten_for(torch.bfloat16),
            )
            for name in ("layer_norm", "pre_rms_norm", "_vector_add")
        ),
        fault(
            "launches nothing for fp16",
            "^float16 layer_norm",
            INFERENCE,
            "layer_norm",
            unwritten_for(torch.float16),
        ),
        fault("loses the residual", "sum is off", INFERENCE, "pre_rms_norm", losing_the_residual),
        fault(
            "ignores the factor", "_vector_add is off", INFERENCE, "_vector_add", argument_is(2, lambda _: 1)
        ),
        fault(
            "is silent on fp64", "took float64", INFERENCE, "_vector_add", argument_is(0, torch.Tensor.float)
        ),
    ],
    "zero2_gpu": [
        fault("counts one step too many", AWAY, *ADAM, argument_is(7, lambda step: step + 1)),
        fault("does not decay", AWAY, *ADAM, argument_is(10, lambda _: 0)),
    ],
    "zero2_offload": [
        Scene("takes an empty first step", "", starting_with_an_empty_step, lambda: release() >= (0, 14)),
        *(
            fault("counts one step too many", AWAY, "cpu_adam", name, argument_is(1, lambda n: n + 1), **when)
            for name, when in (("adam_update", {"since": (0, 4)}), ("adam_update_copy", {"until": (0, 3)}))
        ),
        fault(
            "leaves the model's weights",
            "did not fall",
            "cpu_adam",
            "adam_update_copy",
            argument_is(12, lambda _: torch.zeros(4096, dtype=torch.float16)),
            until=(0, 3),
        ),
        Scene("spoils fp16", f"^float16 .* {AWAY}", truncated_weights(torch.float16), after_0_3),
        Scene("spoils bf16", f"^bfloat16 .* {AWAY}", truncated_weights(torch.bfloat16), after_0_3),
    ],
    "transformer": [
        fault(
            "ignores the mask",
            "output is off",
            "transformer",
            "forward_fp32",
            argument_is(2, torch.zeros_like),
        ),
        fault("spoils fp16", "^float16 input gradient", "transformer", "backward_fp16", wrong_gradient(0)),
        *(
            fault(
                f"spoils {name}",
                f"^float32 {name} gradient",
                "transformer",
                "backward_fp32",
                wrong_gradient(n),
            )
            for n, name in enumerate(GRADIENTS)
        ),
    ],
}
SCENES = {f"deepspeed.{name}": [RIGHT, *faults] for name, faults in FAULTS.items()}
