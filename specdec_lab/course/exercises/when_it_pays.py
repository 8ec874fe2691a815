"""The exercises of lesson 07."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from specdec_lab.course.exercises.exercise import Exercise
from specdec_lab.theory import expected_tokens


def _positions_tested(accepted: int, proposed: int) -> int:
    return accepted + 1 if accepted < proposed else accepted


def _estimate_alpha(
    steps: list[tuple[int, int]], *, tested: Callable[[int, int], int] = _positions_tested
) -> float:
    total_accepted = sum(accepted for accepted, _ in steps)
    total_tested = sum(tested(accepted, proposed) for accepted, proposed in steps)
    return total_accepted / total_tested


def _overall_speedup(prefill: float, tokens: int, gain: float, extra: float) -> float:
    plain_time = prefill + tokens
    speculative_time = prefill * (1 + extra) + tokens / gain
    return plain_time / speculative_time


def _predict_speedup(
    target_logits: Tensor,  # (positions, vocab)
    draft_logits: Tensor,
    temperature: float,
    k: int,
    c: float,
    v: float,
    *,
    combine: Callable[[Tensor, Tensor], Tensor] = torch.minimum,
    bonus: int = 1,
) -> float:
    if temperature == 0:
        alpha = (target_logits.argmax(-1) == draft_logits.argmax(-1)).float().mean()
    else:
        p = (target_logits / temperature).softmax(-1)
        q = (draft_logits / temperature).softmax(-1)
        alpha = combine(p, q).sum(-1).mean()
    return (expected_tokens(float(alpha), k) - 1 + bonus) / (k * c + v)


TARGET_LOGITS = torch.tensor([[2.0, 1, 0], [0, 3, 1], [1, 0, 2], [2, 0, 0]])
DRAFT_LOGITS = torch.tensor([[1.0, 2, 0], [0, 2, 1], [0, 0, 2], [1, 0, 0]])

EXERCISES = {
    "predict_speedup": Exercise(
        _predict_speedup,
        cases=[
            (TARGET_LOGITS, DRAFT_LOGITS, 0, 3, 0.1, 1.2),
            (TARGET_LOGITS, DRAFT_LOGITS, 0.5, 2, 0.2, 1.0),
            (TARGET_LOGITS, DRAFT_LOGITS, 1.5, 5, 0.05, 1.5),
        ],
        mistakes={
            "sum(p q) is how often two independent draws match. Alpha is sum(min(p, q)).": (
                partial(_predict_speedup, combine=torch.mul)
            ),
            "every round also emits the target's own token: a correction, or the bonus.": (
                partial(_predict_speedup, bonus=0)
            ),
            "you left the temperature out of p and q.": (
                lambda target, draft, temperature, *rest: _predict_speedup(
                    target, draft, float(temperature > 0), *rest
                )
            ),
        },
        tolerance=1e-4,
    ),
    "estimate_alpha": Exercise(
        _estimate_alpha,
        cases=[([(1, 4), (4, 4), (0, 4)],), ([(2, 2), (0, 0), (1, 3)],)],
        mistakes={
            "you divided by all the draft tokens. Those after a rejection were never tested.": (
                partial(_estimate_alpha, tested=lambda accepted, proposed: proposed)
            ),
            "a step whose draft tokens were all accepted had no rejection to count.": (
                partial(_estimate_alpha, tested=lambda accepted, proposed: accepted + 1)
            ),
        },
    ),
    "overall_speedup": Exercise(
        _overall_speedup,
        cases=[(10, 100, 2, 0.1), (300, 20, 2, 0.1), (0, 50, 3, 0.2)],
        mistakes={
            "the draft needs a prefill too, which plain decoding does not pay for.": (
                lambda prefill, tokens, gain, extra: _overall_speedup(prefill, tokens, gain, 0)
            ),
            "you sped the prefill up too. Speculation does nothing for it.": (
                lambda prefill, tokens, gain, extra: (
                    gain * _overall_speedup(prefill, tokens, 1, extra)
                )
            ),
        },
    ),
}
