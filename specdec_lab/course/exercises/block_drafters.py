"""The exercises of lesson 17."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from specdec_lab.course.exercises.exercise import Exercise, Inspection, Mistake, token_list
from specdec_lab.course.exercises.tiny_models import VOCAB, cache_of, tiny_llama
from specdec_lab.heads.block import block_mask

MASK_ID = VOCAB - 1


def _mask(
    anchors: Tensor, slots: int, context_length: int, *, sees_anchor: int = 0, causal: bool = False
) -> list:
    mask = block_mask(anchors + sees_anchor, slots, context_length)
    return (mask.tril(context_length) if causal else mask).tolist()


def _markov_chain(
    logits: Tensor, anchor: int, w1: Tensor, w2: Tensor, *, previous_is: str = "drafted"
) -> list[int]:
    tokens = [anchor]
    for index, row in enumerate(logits):
        uncorrected = int(logits[index - 1].argmax()) if index else anchor
        previous = {"drafted": tokens[-1], "anchor": anchor, "uncorrected": uncorrected}
        tokens.append(int((row + w2 @ w1[previous[previous_is]]).argmax()))
    return tokens[1:]


def _verification_length(
    confidences: Sequence[float],
    pass_costs: Sequence[float],
    *,
    multiplies: bool = True,
    looks_ahead: bool = False,
) -> int:
    survivals = accumulate(confidences, mul) if multiplies else confidences
    expected_tokens = accumulate(survivals, initial=1.0)
    rates = [tokens / cost for tokens, cost in zip(expected_tokens, pass_costs, strict=True)]
    if looks_ahead:
        return rates.index(max(rates))
    falls = (length for length in range(len(confidences)) if rates[length + 1] <= rates[length])
    return next(falls, len(confidences))


def _inspect_draft(answer: Callable, tokens: list[int], k: int, in_cache: int) -> None:
    model = tiny_llama(layers=1)
    features = torch.randn(len(tokens) - 1, model.config.hidden_size)
    cache = cache_of(model, [])
    injected_at: list[int] = []
    blocks: list[tuple[list[int], list[int], Tensor]] = []

    def inject(given: Tensor, positions: Any, cache: Any) -> None:
        positions = torch.as_tensor(positions).flatten()
        if not (positions < len(features)).all() or not torch.equal(given, features[positions]):
            hint = "feature t belongs at position t. Unlike in EAGLE, nothing is shifted."
            wanted = list(range(in_cache, len(features)))
            raise Mistake(hint, "positions of the features", wanted, positions)
        injected_at.extend(positions.tolist())
        model.model(inputs_embeds=given[None], position_ids=positions[None], cache=cache)

    def head(ids: Any, positions: Any, cache: Any) -> Tensor:
        ids, positions = (torch.as_tensor(each).view(1, -1) for each in (ids, positions))
        logits = model(ids, position_ids=positions, cache=cache).logits[0]
        blocks.append((ids[0].tolist(), positions[0].tolist(), logits))
        return logits

    if in_cache:
        inject(features[:in_cache], range(in_cache), cache)
    drafted = token_list(answer(inject, head, cache, features.clone(), list(tokens), MASK_ID, k))
    if injected_at != list(range(len(features))):
        hint = "inject each feature that the cache lacks, and no other."
        raise Mistake(hint, "positions in the context", list(range(len(features))), injected_at)
    if len(blocks) != 1:
        raise Mistake("one call of the head drafts the whole block.", "calls", 1, len(blocks))
    ((ids, positions, logits),) = blocks
    if ids != (block := [tokens[-1], *[MASK_ID] * k]):
        raise Mistake("the block is the anchor, and then k masks.", "ids", block, ids)
    if positions != (wanted := list(range(len(features), len(tokens) + k))):
        hint = "the anchor keeps its position in the text, and each mask is one further on."
        raise Mistake(hint, "positions", wanted, positions)
    if drafted != (expected := logits[1:].argmax(-1).tolist()):
        hint = "a mask predicts its own position, so leave out the anchor's row, and not the last."
        raise Mistake(hint, "draft tokens", expected, drafted)
    if cache.get_seq_length() != len(features):
        hint = "remove all k + 1 of the block's entries. The anchor's came from no feature either."
        raise Mistake(hint, "length of the cache", len(features), cache.get_seq_length())


LOGITS = torch.tensor([[1.0, 0.0, 0.5], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
NEXT_IN_TURN = 2 * torch.eye(3).roll(1, 0)  # as w2: a bias towards the token after the previous one
EXERCISES: dict[str, Exercise | Inspection] = {
    "training_mask": Exercise(
        _mask,
        cases=[(torch.tensor([1]), 2, 3), (torch.tensor([1, 3]), 2, 4), (torch.tensor([2]), 3, 2)],
        mistakes={
            "a block sees the anchor's feature, which the target has not made when we draft.": (
                partial(_mask, sees_anchor=1)
            ),
            "inside a block, attention goes both ways.": partial(_mask, causal=True),
        },
    ),
    "markov_chain": Exercise(
        _markov_chain,
        cases=[(LOGITS, 0, torch.eye(3), NEXT_IN_TURN), (LOGITS, 1, torch.eye(3), NEXT_IN_TURN)],
        mistakes={
            "every bias comes from the anchor. Use the token that you have just chosen.": (
                partial(_markov_chain, previous_is="anchor")
            ),
            "the previous token is the one chosen with its bias, so this needs a loop.": (
                partial(_markov_chain, previous_is="uncorrected")
            ),
        },
    ),
    "verification_length": Exercise(
        _verification_length,
        cases=[
            ([0.8, 0.5, 0.6], [1.0, 1.2, 1.4, 1.6]),
            ([0.8, 0.9], [1.0, 1.9, 2.0]),
            ([0.9, 0.9], [1.0, 1.0, 1.0]),
        ],
        mistakes={
            "a token counts only if all before it are accepted. Multiply the confidences.": (
                partial(_verification_length, multiplies=False)
            ),
            "that is the retrospective search, which biases sampling. Stop at the first fall.": (
                partial(_verification_length, looks_ahead=True)
            ),
        },
    ),
    "dflash_draft": Inspection(
        _inspect_draft,
        cases=[
            {"tokens": [3, 1, 4, 5], "k": 4, "in_cache": 0},
            {"tokens": [2, 7, 1, 8, 9, 6], "k": 3, "in_cache": 2},
            {"tokens": [1, 6, 2], "k": 1, "in_cache": 1},
        ],
    ),
}
