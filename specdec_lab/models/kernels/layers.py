"""A model's layers as `c/layers.c` reads them, so that one call runs them all."""

from collections.abc import Collection, Sequence
from ctypes import pointer
from typing import Any

from torch import Tensor

from specdec_lab.models.kernels import native
from specdec_lab.models.llama_layers import Layer
from specdec_lab.utils.interrupts import check_interrupt

LONG_PASS_TOKENS = 32  # a longer pass returns after each sublayer, so that it can be interrupted


class NativeLayers:
    """It holds only the addresses of the weights, whose matrices must all be panels."""

    def __init__(
        self, shape: native.Shape, layers: Sequence[Layer], without_rope: Collection[int]
    ) -> None:
        self._shape = shape
        self._owners = layers
        described = [
            _describe(each, index not in without_rope) for index, each in enumerate(layers)
        ]
        self._layers = (native.Layer * len(layers))(*described)

    def add(self, sequences: list[native.Sequence], states: Tensor, sublayers: range) -> Tensor:
        """The residual stream `states` (tokens, hidden) after these sublayers."""
        run = native.kernels().run_sublayers
        array = (native.Sequence * len(sequences))(*sequences)
        states = states.clone()  # C adds in place, and the caller may keep these as hidden states
        arguments = self._shape, self._layers, array, len(array), states.data_ptr(), len(states)
        step = 1 if len(states) > LONG_PASS_TOKENS else len(sublayers)
        for first in sublayers[::step]:
            check_interrupt()
            if not run(*arguments, first, first + step):
                raise MemoryError(f"A pass of {len(states)} tokens does not fit. Score fewer.")
        return states


def _describe(layer: Layer, uses_rope: bool) -> native.Layer:
    linears: list[Any] = layer.linears
    return native.Layer(
        layer.attention_norm.data_ptr(),
        None if layer.head_norms is None else layer.head_norms.data_ptr(),
        layer.mlp_norm.data_ptr(),
        *(pointer(linear.panels.matrix) for linear in linears),
        uses_rope,
    )
