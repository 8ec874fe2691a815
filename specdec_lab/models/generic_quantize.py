"""Quantised matrix products for a model that runs through transformers on a CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from specdec_lab.models.kernels.linear import Linear, usable_kernels


def quantize_module(module: Any, quantization: str) -> tuple[int, int]:
    """Change `module` in place. Returns how many weights are now quantised, and of how many.

    The original weights stay, since a model's code may read them directly.
    """
    from transformers.pytorch_utils import Conv1D

    matrices: dict[Any, Tensor] = {}  # (outputs, inputs) for each linear layer
    left_alone = 0
    for part in module.modules():
        if type(part) is torch.nn.Linear:
            matrices[part] = part.weight.detach()
        elif type(part) is Conv1D:  # GPT-2's linear layer, which stores its weight transposed
            matrices[part] = part.weight.detach().T
        elif not isinstance(part, torch.nn.Embedding | torch.nn.Conv1d):
            own = part.parameters(recurse=False)
            left_alone += sum(weight.numel() for weight in own if weight.ndim > 1)
    count = sum(weight.numel() for weight in matrices.values())
    widths = {weight.shape[1] for weight in matrices.values()}
    kernel = usable_kernels(module.device, module.dtype, widths, quantization)[0]
    if not kernel.quantization:
        return 0, count + left_alone
    for part, weight in matrices.items():
        bias = None if part.bias is None else part.bias.detach()
        part.forward = partial(_multiply, kernel(weight.contiguous(), bias))
    return count, count + left_alone


def _multiply(linear: Linear, x: Tensor) -> Tensor:
    """From (..., inputs) to (..., outputs)."""
    rows = x.reshape(-1, x.shape[-1]).float()
    return linear(rows).reshape(*x.shape[:-1], -1).to(x.dtype)
