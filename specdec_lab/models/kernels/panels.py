"""A weight matrix in the layout that `c/panels.h` describes."""

from ctypes import addressof

import numpy as np
import torch
from torch import Tensor

from specdec_lab.models.kernels import native

CACHE_LINE = 64  # bytes


class Panels:
    """A matrix (outputs, inputs) with `bits` for each weight: 16, 8 or 4."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, bits: int = 16) -> None:
        if not native.available() or (bits == 16 and weight.dtype != torch.bfloat16):
            raise RuntimeError("The panel kernel cannot hold this matrix.")
        kernels = native.kernels()
        self.outputs, self.inputs = weight.shape
        self.bias = None if bias is None else bias.float().contiguous()
        self.matrix = native.Matrix(
            bias=None if self.bias is None else self.bias.data_ptr(),
            inputs=self.inputs,
            outputs=self.outputs,
            format=kernels.format_for(bits),
        )
        self.nbytes = kernels.matrix_bytes(self.matrix)
        # Unlike torch, numpy asks Linux for huge pages, which are faster to stream.
        self._memory = np.empty(self.nbytes + CACHE_LINE, np.uint8)
        address = self._memory.ctypes.data
        self.matrix.panels = address + -address % CACHE_LINE

        is_bf16 = weight.dtype == torch.bfloat16
        source = (weight if is_bf16 else weight.float()).contiguous()
        kernels.quantize(self.matrix, source.data_ptr(), is_bf16)

    def extend(self, rest: "Panels") -> None:
        """Put the outputs of `rest` after our own. Once only."""
        self._rest = rest
        self.matrix.rest = addressof(rest.matrix)
        self.outputs += rest.outputs

    def multiply(self, x: Tensor) -> Tensor:
        """From `x` (rows, inputs) to (rows, outputs), both in float32."""
        rows, inputs = x.shape
        if inputs != self.inputs or x.dtype != torch.float32:  # C would read out of bounds
            raise ValueError(f"Expected float32 rows of {self.inputs}, got {x.dtype} {x.shape}.")
        x = x.contiguous()
        y = x.new_empty(rows, self.outputs)
        native.kernels().multiply(self.matrix, x.data_ptr(), y.data_ptr(), rows)
        return y
