"""The training-time test: draft from every position of a text at once (lesson 16)."""

import torch
from torch import Tensor

from specdec_lab.heads.sequential import SequentialNetwork


def training_time_test_mask(
    step: int, query_positions: Tensor, key_positions: Tensor, key_steps: Tensor
) -> Tensor:
    """(queries, keys), where True is visible. `key_steps` is the step that made each key.

    A query's draft began `step` positions before it. It attends to step 0's keys up to there, and
    then to the one key that each later step added to that draft.
    """
    distance = query_positions[:, None] - key_positions
    return torch.where(key_steps == 0, distance >= step, distance == step - key_steps)


def unroll(
    network: SequentialNetwork,
    embedded: Tensor,  # (tokens, hidden) the text
    states: Tensor,  # (tokens, layers × hidden) the target's
    first: int,  # the first position to draft from
    steps: int,
) -> list[Tensor]:
    """For each draft step, the LM head's input at the positions from `first + step` on.

    Every draft is given the text's own tokens, as if all its earlier tokens had been accepted.
    """
    from transformers import DynamicCache

    cache = DynamicCache()
    end = len(embedded)
    start = 1  # the first position that this step runs
    features = network.project_target_states(states[: end - 1])
    key_positions = key_steps = torch.arange(0, device=embedded.device)
    is_chained = network.module_count > 1
    predictions = [embedded[:0]] * steps
    for step in range(min(steps, end - first)):
        positions = torch.arange(start, end, device=embedded.device)
        if is_chained:  # each module has its own KV cache, with a key for every position
            mask = positions[:, None] >= positions
        else:
            key_positions = torch.cat([key_positions, positions])
            key_steps = torch.cat([key_steps, torch.full_like(positions, step)])
            mask = training_time_test_mask(step, positions, key_positions, key_steps)
            if network.window:
                mask &= positions[:, None] - step - key_positions < network.window
        attention = network.attention_inputs(positions, mask, cache)
        module = step if is_chained else 0
        features, head_input = network.step(module, features, embedded[start:], attention)
        predictions[step] = head_input[first + step - start :]

        # The output at t is the next step's input at t + 1.
        next_start = start + 1 if is_chained else first + step + 1
        features = features[next_start - 1 - start : -1]
        start = next_start
    return predictions
