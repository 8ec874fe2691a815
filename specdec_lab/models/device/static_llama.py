"""The tuned decoder's layers as a static pass."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specdec_lab.models.attention import (
    Rotation,
    grouped_query_attention,
    split_heads,
    without_cudnn_attention,
)
from specdec_lab.models.base import Output, Request, Sublayer
from specdec_lab.models.device.static_cache import StaticCache
from specdec_lab.models.device.static_pass import WIDTHS, Inputs, StaticRunner, padded_width

if TYPE_CHECKING:
    from specdec_lab.models.llama import TunedLlama

MAX_PADDED_TOKENS = 512  # a larger pass is compute-bound, so its padding would cost time


def fits(requests: Sequence[Request], starts: list[int]) -> bool:
    """Is a static pass the better way to run these?"""
    caches = [request.cache for request in requests]
    buffers = {cache.buffer for cache in caches if isinstance(cache, StaticCache)}
    if len(buffers) != 1:
        return False
    sequences = buffers.pop().sequences
    if sequences > 1 and 0 in starts:  # a prefill runs alone, so the other slots would be padding
        return False
    width = padded_width(max(len(request.tokens) for request in requests))
    return width in WIDTHS and sequences * width <= MAX_PADDED_TOKENS


def run(
    model: "TunedLlama", runner: StaticRunner, requests: Sequence[Request], starts: list[int]
) -> list[Output]:
    skip = requests[0].skip
    layers = tuple(sorted({layer for request in requests for layer in request.hidden_layers}))
    forward = partial(_forward, model, skip, layers)
    results = runner.run(forward, (skip, layers), requests, starts)

    # The LM head stays outside the graph, so it reads only the tokens that are scored, and no
    # graph holds logits. The host queues it while the device is still busy with the layers.
    scored = []
    scored_counts = []
    for request, (head_input, *_) in zip(requests, results, strict=True):
        count = (request.last or len(request.tokens)) if request.head else 0
        scored.append(head_input[len(head_input) - count :])
        scored_counts.append(count)
    all_scored = torch.cat(scored) if len(scored) > 1 else scored[0]
    all_logits = model.head(all_scored).split(scored_counts)

    outputs = []
    for request, logits, (_, *states) in zip(requests, all_logits, results, strict=True):
        hidden = {layer: states[layers.index(layer)] for layer in sorted(request.hidden_layers)}
        outputs.append(Output(logits, hidden))
    return outputs


def _forward(
    model: "TunedLlama",
    skip: Collection[Sublayer],
    layers: Sequence[int],
    entries: Tensor,  # (layers, keys or values, kv_heads, sequences, slots, head_size)
    inputs: Inputs,
) -> list[Tensor]:
    """The LM head's input, then the input of each of `layers`: all (sequences, width, hidden)."""
    shape = inputs.tokens.shape  # (sequences, width)
    mask = inputs.mask(entries.dtype, repeats=model.heads // model.kv_heads)[:, None]
    first_slots = torch.arange(shape[0], device=entries.device)[:, None] * entries.shape[4]
    flat_slots = (first_slots + inputs.slots).flatten()  # indices into (sequences × slots)

    def attend_rotated(rotation: Rotation, layer: int, qkv: Tensor) -> Tensor:
        queries, new_entries = split_heads(qkv, rotation, model.kv_heads)
        entries[layer].flatten(2, 3)[:, :, flat_slots] = new_entries.to(entries.dtype)
        keys, values = entries[layer, :, :, :, : inputs.window].transpose(1, 2)
        queries = queries.to(entries.dtype).unflatten(0, shape)
        return grouped_query_attention(queries, keys, values, mask).flatten(0, 1)

    positions = inputs.positions.flatten()
    attend = model.with_rope(lambda rotation: partial(attend_rotated, rotation), positions)
    with without_cudnn_attention(model.device):
        embeddings = model.embed(inputs.tokens.flatten())
        add_sublayers = partial(model.add_sublayers, attend, False)  # not batch-invariant
        head_input, hidden = model.run_layers(embeddings, add_sublayers, skip, layers)
    outputs = [head_input, *(hidden[layer] for layer in layers)]
    return [states.unflatten(0, shape) for states in outputs]
