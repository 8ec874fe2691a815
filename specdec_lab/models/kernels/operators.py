"""RMSNorm and the SwiGLU gate: in torch, and as one call each to `c/operators.c`."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from specdec_lab.models.kernels import native


class Operators:
    def __init__(self, eps: float) -> None:
        self.eps = eps

    def norm(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        """RMSNorm over the last dimension of `x` (tokens, ..., hidden)."""
        return rms_norm(x, x.shape[-1:], weight, self.eps)

    def gate(self, gate_up: Tensor, batch_invariant: bool) -> Tensor:
        """silu(gate) × up (tokens, intermediate), from `gate_up` (tokens, 2 × intermediate)."""
        gate, up = gate_up.chunk(2, -1)
        if batch_invariant:  # exp rounds differently at the places where threads split a tensor
            return torch.stack([silu(row) for row in gate]) * up
        return silu(gate) * up


class NativeOperators(Operators):
    """Fewer calls, which are most of a small model's time. Needs float32 rows in multiples of 8."""

    def norm(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None:
            return super().norm(x)
        y = torch.empty_like(x)
        native.library().norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), *x.shape, self.eps)
        return y

    def gate(self, gate_up: Tensor, batch_invariant: bool) -> Tensor:
        x = gate_up.contiguous()
        rows, fused_width = x.shape
        width = fused_width // 2
        y = x.new_empty(rows, width)
        native.kernels().gate(x.data_ptr(), y.data_ptr(), rows, width)
        return y
