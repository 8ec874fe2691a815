"""The exercises of lesson 02."""

from collections.abc import Callable
from functools import partial

from specdec_lab.course.exercises import tiny_models
from specdec_lab.course.exercises.exercise import (
    Exercise,
    Inspection,
    Mistake,
    require_round,
    token_list,
)
from specdec_lab.models.cache import common_prefix_length
from specdec_lab.theory import expected_tokens, speedup


def _through_end(block: list[int], end: int) -> list[int]:
    return block[: block.index(end) + 1] if end in block else block


def _before_end(block: list[int], end: int) -> list[int]:
    return block[: block.index(end)] if end in block else block


def _best_k(
    alpha: float,
    c: float,
    *,
    objective: Callable[[float, int, float], float] = speedup,
    min_k: int = 0,
) -> int:
    return max(range(min_k, 11), key=lambda k: objective(alpha, k, c))


def _verify_whole(
    prefix: list[int],
    draft_tokens: list[int],
    choices: list[int],
    *,
    shift: int = 1,
    add_correction: bool = True,
    add_bonus: bool = True,
) -> list[int]:
    target_tokens = choices[len(prefix) - shift :]
    for index, draft_token in enumerate(draft_tokens):
        if draft_token != target_tokens[index]:
            accepted = draft_tokens[:index]
            return [*accepted, target_tokens[index]] if add_correction else accepted
    return [*draft_tokens, choices[-1]] if add_bonus else draft_tokens


def _inspect_round(
    answer: Callable,
    tokens: list[int],
    k: int,
    draft_noise: float,
    in_target_cache: int,
    in_draft_cache: int,
) -> None:
    target = tiny_models.tiny_llama()
    draft = tiny_models.noisy_copy(target, draft_noise)
    draft_tokens = tiny_models.greedy_tokens(draft, tokens, k)
    choices = tiny_models.greedy_tokens(target, tokens, k + 1)
    expected = choices[: common_prefix_length(draft_tokens, choices) + 1]
    late = tiny_models.choice_after(target, tokens + draft_tokens[:1])
    target_cache = tiny_models.cache_of(target, tokens[:in_target_cache])
    draft_cache = tiny_models.cache_of(draft, tokens[:in_draft_cache])

    with tiny_models.recorded_passes(target) as passes:
        emitted = token_list(answer(target, draft, target_cache, draft_cache, list(tokens), k))
    tiny_models.require_one_pass(passes)
    lag = "Feed each model all that its cache lacks: after a bonus token the draft lacks two."
    if_short = f"too few tokens were accepted, or the target's own token is missing. {lag}"
    if in_draft_cache < len(tokens) - 1 and emitted != expected:  # the other cases came first
        raise Mistake(f"a cache was behind. {lag}", "tokens", expected, emitted)
    require_round(emitted, expected, k, late, if_short)

    cached = (tokens + emitted)[:-1]
    if_inexact = f"a cache holds entries of the wrong tokens. {lag}"
    tiny_models.require_cache(target, target_cache, cached, "the target's cache", if_inexact)
    tiny_models.require_cache(
        draft, draft_cache, cached, "the draft's cache", if_inexact, may_lack=1
    )


def _round_case(
    tokens: list[int], draft_noise: float, target_lacks: int = 1, draft_lacks: int = 1
) -> dict[str, object]:
    return {
        "tokens": tokens,
        "k": 3,
        "draft_noise": draft_noise,
        "in_target_cache": len(tokens) - target_lacks,
        "in_draft_cache": len(tokens) - draft_lacks,
    }


EXERCISES: dict[str, Exercise | Inspection] = {
    "cut_block": Exercise(
        lambda block, end, remaining_tokens: _through_end(block, end)[:remaining_tokens],
        cases=[
            ([5, 6, 7], 9, 8),
            ([5, 9, 7], 9, 8),
            ([5, 6, 7], 9, 2),
            ([5, 6, 9], 9, 1),
            ([9, 9], 9, 4),
        ],
        mistakes={
            "you ran past the end token. It can be anywhere in `block`.": (
                lambda block, end, remaining_tokens: block[:remaining_tokens]
            ),
            "you overshot the token budget. The last argument says how many more may come.": (
                lambda block, end, remaining_tokens: _through_end(block, end)
            ),
            "the end token itself belongs to the output.": (
                lambda block, end, remaining_tokens: _before_end(block, end)[:remaining_tokens]
            ),
        },
    ),
    "best_k": Exercise(
        _best_k,
        cases=[(0.8, 0.1), (0.5, 0.2), (0.3, 0.5), (0.95, 0.01), (0.7, 0.05)],
        mistakes={
            "you left out K = 0. When alpha is below c, not drafting at all is best.": (
                partial(_best_k, min_k=1)
            ),
            "you maximised the acceptance length. Divide by the cost of a step, 1 + K c.": (
                partial(_best_k, objective=lambda alpha, k, c: expected_tokens(alpha, k))
            ),
            "1 / (1 - alpha) holds only for unbounded K. Sum the powers up to K.": (
                partial(_best_k, objective=lambda alpha, k, c: 1 / (1 - alpha) / (1 + k * c))
            ),
        },
    ),
    "verify_whole": Exercise(
        _verify_whole,
        cases=[
            ([1, 2], [3, 4, 5], [7, 3, 4, 6, 8]),
            ([1], [3, 4], [3, 4, 5]),
            ([1, 2, 3], [9, 5], [2, 3, 4, 5, 6]),
        ],
        mistakes={
            "you read `choices` one position late. Start from index len(prefix) - 1.": (
                partial(_verify_whole, shift=0)
            ),
            "a rejection emitted no token, so decoding could stall. Add the target's choice.": (
                partial(_verify_whole, add_correction=False)
            ),
            "you dropped the bonus token. The last position predicts one more, for free.": (
                partial(_verify_whole, add_bonus=False)
            ),
            "you returned only the accepted draft tokens. Add the target's own token.": (
                partial(_verify_whole, add_correction=False, add_bonus=False)
            ),
        },
    ),
    "greedy_round": Inspection(
        _inspect_round,
        cases=[
            _round_case([3, 1, 4, 1, 5], draft_noise=0),
            _round_case([2, 7, 1, 8], draft_noise=1),
            _round_case([1, 6, 1, 8], draft_noise=0.1),
            _round_case([3, 1, 4, 1, 5], draft_noise=0, draft_lacks=2),
            _round_case([2, 7, 1], draft_noise=0.1, target_lacks=3, draft_lacks=3),
        ],
    ),
}
