"""Right stand-ins for DeepSpeed's compiled ops, with the arguments that its Python code passes them."""

import math

import torch
from kiln_checks.deepspeed.base import release
from torch.nn import functional

from . import gpu


def adam_step(weights, gradient, mean, square, lr, betas, eps, step, decoupled, corrected, decay):
    gradient = gradient.float() + (0 if decoupled else decay * weights.float())
    first = betas[0] * mean.float() + (1 - betas[0]) * gradient
    second = betas[1] * square.float() + (1 - betas[1]) * gradient**2
    seen = [1 - beta**step if corrected else 1 for beta in betas]
    update = first / seen[0] / ((second / seen[1]).sqrt() + eps)
    weights.copy_(weights.float() * (1 - lr * decay if decoupled else 1) - lr * update)
    mean.copy_(first)
    square.copy_(second)


def memory_of(lists):
    """The real ops heed no strides, and launch nothing if the last tensor is empty."""
    rows = zip(*lists, strict=True) if lists[0][-1].numel() else []
    return [[tensor.as_strided((tensor.numel(),), (1,)) for tensor in row] for row in rows]


@gpu.kernel
def multi_tensor_adam(chunk, flag, lists, lr, beta1, beta2, eps, step, decoupled, corrected, decay):
    for gradient, weights, mean, square in memory_of(lists):
        adam_step(weights, gradient, mean, square, lr, (beta1, beta2), eps, step, decoupled, corrected, decay)


def lion_step(weights, gradient, momentum, lr, betas, decay):
    direction = torch.lerp(gradient.float(), momentum.float(), betas[0]).sign()
    weights.copy_(weights.float() * (1 - lr * decay) - lr * direction)
    momentum.copy_(torch.lerp(gradient.float(), momentum.float(), betas[1]))


@gpu.kernel
def multi_tensor_lion(chunk, flag, lists, lr, beta1, beta2, step, decay):
    for gradient, weights, momentum in memory_of(lists):
        lion_step(weights, gradient, momentum, lr, (beta1, beta2), decay)


def lamb(weights, copy, *rest):
    """`copy` is an empty tensor of the CPU when there is none to make."""
    return lamb_kernel(weights, *rest)


@gpu.kernel
def lamb_kernel(weights, mean, square, gradient, lr, beta1, beta2, most, least, eps, scale, *rest):
    step, root_first, corrected, decay = rest
    mean.lerp_(gradient / scale, 1 - beta1)
    square.lerp_((gradient / scale) ** 2, 1 - beta2)
    update = mean / (square.sqrt() + eps if root_first else (square + eps).sqrt()) + decay * weights
    trust = (weights.norm() / update.norm()).clamp(least, most)
    weights -= lr * (math.sqrt(1 - beta2**step) / (1 - beta1**step) if corrected else 1) * trust * update
    return trust


def require_kernel_for(tensor, types=(torch.float32, torch.float16, torch.bfloat16)):
    if tensor.dtype not in types:
        raise RuntimeError(f"there is no kernel for {tensor.dtype}")


def adam_on_cpu(created, step, lr, beta1, beta2, eps, decay, corrected, *tensors):
    if release() < (0, 4):
        require_kernel_for(tensors[0], [torch.float32])
    adam_step(*tensors, lr, (beta1, beta2), eps, step, created[5], corrected, decay)


def adagrad_on_cpu(created, step, lr, eps, decay, weights, gradient, square):
    gradient = gradient.float() + decay * weights.float()
    square += gradient**2
    weights.copy_(weights.float() - lr * gradient / (square.sqrt() + eps))


def lion_on_cpu(created, step, lr, beta1, beta2, decay, *tensors):
    lion_step(*tensors, lr, (beta1, beta2), decay)


def cpu_optimizer(name, step):
    """The functions of such an op. `step` is given the settings that the optimizer was created with."""
    created = {}

    def create(number, *settings):
        created[number] = settings

    def update(number, *arguments):
        require_kernel_for(gpu.tensors_in(arguments)[0])
        step(created[number], *arguments)

    def update_copy(*arguments):
        """The last is a pointer to the fp16 weights, whatever its shape."""
        update(*arguments[:-1])
        weights, *_, copy = gpu.tensors_in(arguments)
        copy.as_strided(weights.shape, weights.stride()).copy_(weights)

    return {
        f"create_{name}": create,
        f"destroy_{name}": lambda number: None,
        f"{name}_update": update,
        f"{name}_update_copy": update_copy,
    }


@gpu.kernel
def layer_norm(values, scale, bias, eps):
    require_kernel_for(values)
    variance, mean = torch.var_mean(values.float(), -1, unbiased=False, keepdim=True)
    return ((values - mean) / (variance + eps).sqrt() * scale + bias).to(values.dtype)


@gpu.kernel
def pre_rms_norm(values, residual, scale, eps):
    require_kernel_for(values)
    total = values + residual
    mean_square = total.float().norm(dim=-1, keepdim=True) ** 2 / total.shape[-1]
    return [(total / (mean_square + eps).sqrt()).to(values.dtype) * scale, total]


@gpu.kernel
def vector_add(left, right, factor):
    require_kernel_for(left)
    return left.mul_(factor).add_(right)


def transformer():
    """The layer with its norms first and no dropout. It computes in fp32, and keeps autograd's graph."""
    settings, graphs = {}, {}

    def create(number, batch, hidden, heads, inner, attention_dropout, dropout, eps, seed, norm_first, *_):
        assert (attention_dropout, dropout, norm_first) == (0, 0, True)
        settings[number] = heads, eps

    def layer(heads, eps, mask, state, *parameters):
        qkv, out, second_norm, up, down, first_norm = zip(parameters[::2], parameters[1::2], strict=True)
        width = state.shape[-1:]
        projected = functional.linear(functional.layer_norm(state, width, *first_norm, eps), *qkv)
        query, key, value = projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        shares = (query @ key.mT / math.sqrt(key.shape[-1]) + mask).softmax(-1)
        state = state + functional.linear((shares @ value).transpose(1, 2).flatten(2), *out)
        hidden = functional.linear(functional.layer_norm(state, width, *second_norm, eps), *up)
        return state + functional.linear(functional.gelu(hidden, approximate="tanh"), *down)

    @gpu.kernel
    def forward(number, inputs, mask, *rest):
        leaves = [tensor.detach().float().requires_grad_() for tensor in (inputs, *rest[:12])]
        with torch.enable_grad():
            outputs = layer(*settings[number], mask.float(), *leaves)
        graphs[number] = outputs, leaves
        # The op also returns 16 buffers, which only its backward pass reads.
        return [outputs.detach().to(inputs.dtype), *[inputs] * 16]

    @gpu.kernel
    def backward(number, upstream, *_):
        gradients = torch.autograd.grad(*graphs.pop(number), upstream.float())
        return [gradient.to(upstream.dtype) for gradient in gradients]

    functions = {"create_transformer_layer": create, "forward": forward, "backward": backward}
    return {f"{name}_{kind}": function for name, function in functions.items() for kind in ("fp16", "fp32")}


# Op -> its module under deepspeed.ops, and that module's functions.
OPS = {
    "cpu_adam": ("adam.cpu_adam_op", cpu_optimizer("adam", adam_on_cpu)),
    "cpu_adagrad": ("adagrad.cpu_adagrad_op", cpu_optimizer("adagrad", adagrad_on_cpu)),
    "cpu_lion": ("lion.cpu_lion_op", cpu_optimizer("lion", lion_on_cpu)),
    "fused_adam": ("adam.fused_adam_op", {"multi_tensor_adam": multi_tensor_adam}),
    "fused_lamb": ("lamb.fused_lamb_op", {"lamb": lamb}),
    "fused_lion": ("lion.fused_lion_op", {"multi_tensor_lion": multi_tensor_lion}),
    "transformer": ("transformer.transformer_op", transformer()),
    "transformer_inference": (
        "transformer.inference.transformer_inference_op",
        {"layer_norm": layer_norm, "pre_rms_norm": pre_rms_norm, "_vector_add": vector_add},
    ),
    "utils": (
        "utils_op",
        {"flatten": torch._utils._flatten_dense_tensors, "unflatten": torch._utils._unflatten_dense_tensors},
    ),
}
