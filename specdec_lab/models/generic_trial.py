"""The trial that decides whether a transformers model can be rolled back and scored in blocks."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

TOLERANCE = 2e-4  # in float32, as a share of the largest logit
SHORT_DTYPES = (torch.bfloat16, torch.float16)
CHUNK = 1 << 20  # weights that are converted at a time, so that they stay in a processor's cache
aten = torch.ops.aten


def agree(logits: Tensor, expected: Tensor) -> bool:
    return not (logits - expected).abs().max() > expected.abs().max() * TOLERANCE


class InFloat32(TorchDispatchMode):
    """Within this, a 16-bit model computes as its float32 copy would, and no such copy is made."""

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is aten.embedding.default:
            return _widen(func(*args, **kwargs or {}))
        if func is aten.linear.default:
            x, weight, *bias = args
            chunks = weight.split(max(1, CHUNK // weight.shape[-1]))
            y = torch.cat([func(_widen(x), _widen(chunk)) for chunk in chunks], -1)
            return y if not bias or bias[0] is None else y + bias[0]
        widen = _widen_dtype if func.is_view else _widen  # a view must share its input's memory
        return func(*tree_map(widen, args), **tree_map(widen, kwargs or {}))


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in SHORT_DTYPES else value
    return _widen_dtype(value)


def _widen_dtype(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in SHORT_DTYPES else value
