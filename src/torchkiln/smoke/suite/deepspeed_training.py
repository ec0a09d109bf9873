"""DeepSpeed starts a process group and trains with ZeRO-2."""

from __future__ import annotations

import atexit
import copy
import os
from typing import Any

from .deepspeed_base import accelerator, need_op, no_compiling
from .deepspeed_optimizers import gpu_precisions
from .harness import Context, Skip, check, require

STEPS = 20
BATCH = 32
ADAM = {"lr": 0.02, "weight_decay": 0.01}
PRECISION_CONFIG: dict[str, dict[str, Any]] = {
    "float32": {},
    "float16": {"fp16": {"enabled": True, "loss_scale": 128}},
    "bfloat16": {"bf16": {"enabled": True}},
}


def join_group(context: Context) -> None:
    """Start a group of one, even inside a larger job. Gloo and NCCL take free loopback ports."""
    import deepspeed
    import torch

    if torch.distributed.is_initialized():
        return
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # A file serves as the store, because PyTorch's TCP store listens on every interface.
    store = (context.scratch / "store").as_uri()
    with no_compiling():
        deepspeed.init_distributed(auto_mpi_discovery=False, init_method=store, rank=0, world_size=1)
    atexit.register(torch.distributed.destroy_process_group)


def train(context: Context, optimizer_class: str, *, offload: bool, precision: str = "float32") -> str:
    """Fit a tiny network with ZeRO-2, beside a copy that plain PyTorch trains."""
    import deepspeed
    import torch

    join_group(context)
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(8, 17), torch.nn.Tanh(), torch.nn.Linear(17, 1))
    plain_optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    inputs = torch.randn(BATCH, 8)
    targets = inputs[:, :1] - inputs[:, 1:2]

    zero: dict[str, Any] = {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": dict(ADAM)},
        "zero_optimization": zero,
        **PRECISION_CONFIG[precision],
    }
    losses, plain_losses = [], []
    with no_compiling():
        model = copy.deepcopy(plain)
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        for _ in range(STEPS):
            outputs = engine(inputs.to(engine.device, getattr(torch, precision)))
            loss = torch.nn.functional.mse_loss(outputs.float(), targets.to(engine.device))
            losses.append(loss.item())
            engine.backward(loss)
            engine.step()
    for _ in range(STEPS):
        loss = torch.nn.functional.mse_loss(plain(inputs), targets)
        plain_losses.append(loss.item())
        plain_optimizer.zero_grad()
        loss.backward()
        plain_optimizer.step()

    used = type(engine.optimizer.optimizer).__name__
    require(used == optimizer_class, f"ZeRO-2 used {used}, not {optimizer_class}")
    course = f"{precision} loss {losses[0]:.3f} -> {losses[-1]:.3f}"
    require(losses[-1] < losses[0] / 4, f"{course} in {STEPS} steps: it did not fall to a quarter")
    gap = (torch.tensor(losses) - torch.tensor(plain_losses)).abs().max().item()
    limit = losses[0] * (1e-3 if precision == "float32" else 0.05)
    require(gap <= limit, f"{course}, but {gap:.1e} away from plain PyTorch; the limit is {limit:.1e}")
    return f"{course}, within {gap:.1e} of plain PyTorch"


@check("init_distributed")
def init_distributed(context: Context) -> str:
    import deepspeed
    import torch

    join_group(context)
    require(deepspeed.comm.get_world_size() == 1, "the group does not have exactly one rank")
    values = torch.arange(4.0, device=accelerator().current_device_name())
    gathered = torch.zeros_like(values)
    deepspeed.comm.all_gather([gathered], values)
    require(torch.equal(gathered, values), f"all_gather returned {gathered.tolist()}")
    return f"all_gather over {torch.distributed.get_backend()}"


@check("zero2_offload")
def zero2_offload(context: Context) -> str:
    need_op(context, "cpu_adam")
    return train(context, "DeepSpeedCPUAdam", offload=True)


@check("zero2_cpu")
def zero2_cpu(context: Context) -> str:
    need_op(context, "cpu_adam")
    if accelerator().device_name() != "cpu":
        raise Skip("DeepSpeed trains on this node's GPU")
    return train(context, "FusedAdam", offload=False)


@check("zero2_gpu", gpu=True)
def zero2_gpu(context: Context) -> str:
    need_op(context, "fused_adam")
    return "; ".join(train(context, "FusedAdam", offload=False, precision=name) for name in gpu_precisions())
