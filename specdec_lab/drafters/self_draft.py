"""The method `self`: the target drafts for itself, with some sublayers skipped (lesson 04)."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self, TypeVar

from torch import Tensor

from specdec_lab.draft import Context, Draft, Drafter
from specdec_lab.drafters.common.chain import draw_chain
from specdec_lab.models.base import Request, Sublayer, Work, sublayers_of
from specdec_lab.utils.checks import draft_size, real_number, whole_number

DEFAULT_K = 4
DEFAULT_CONFIDENCE = 0.7


class SelfDrafter(Drafter):
    """Runs the target without `skip`: layer numbers, or sublayers such as `(3, "mlp")`.

    It has no weights or cache of its own. It stops after a token whose q is under `confidence`.
    """

    def __init__(
        self,
        skip: Iterable[int | Sublayer],
        k: int = DEFAULT_K,
        confidence: float = DEFAULT_CONFIDENCE,
    ) -> None:
        self.skip = _sublayers(skip)
        self.k = draft_size("k", k)
        self.confidence = real_number("confidence", confidence, maximum=1)

    def start(self, context: Context) -> Self:
        context.target.require_skippable(self.skip)
        return self

    def propose(self, context: Context) -> Work[Draft]:
        next_logits = partial(self._next_logits, context)
        return draw_chain(next_logits, context.cache, context, self.k, self.confidence)

    def _next_logits(
        self, context: Context, history: list[int], pending: Tensor | None
    ) -> Work[Tensor]:
        # This reads the whole model's keys and values. What it writes, the loop discards.
        uncached = history[len(context.cache) :]
        output = yield Request(
            context.target, context.cache, uncached, last=1, skip=self.skip, pending=pending
        )
        return output.device_logits[0]


def spread_layers(layer_count: int, count: int) -> set[int]:
    """`count` layers, evenly spaced. The first is never among them: all the others build on it."""
    return {layer_count * step // (count + 1) for step in range(1, count + 1)} - {0}


def _sublayers(skip: Any) -> frozenset[Sublayer]:
    try:
        entries = [entry if isinstance(entry, list | tuple) else [entry] for entry in skip]
        layers = [whole_number("A layer in skip", entry[0]) for entry in entries if len(entry) == 1]
        sublayers = [entry for entry in entries if len(entry) != 1]
        return sublayers_of(layers) | {(layer, kind) for layer, kind in sublayers}
    except (TypeError, ValueError) as error:
        raise TypeError(
            f'skip must list layer numbers or sublayers, as in [5, (7, "mlp")], but got {skip!r}.'
        ) from error


Part = TypeVar("Part")


def least_missed(
    savings: Mapping[Part, float], alpha: Callable[[frozenset[Part]], float], shortlist: int = 3
) -> Iterator[Part]:
    """A greedy search: each round skips the part that loses the least alpha for what it saves.

    `alpha` measures a set of skipped parts. A part's loss changes slowly, so after the first round
    only the `shortlist` best are measured again.
    """
    skipped: frozenset[Part] = frozenset()
    current_alpha = alpha(skipped)
    losses = dict.fromkeys(savings, 0.0)
    while losses:
        ranked = sorted(losses, key=lambda part: losses[part])
        candidates = ranked[:shortlist] if skipped else ranked
        alpha_without = {part: alpha(skipped | {part}) for part in candidates}
        for part in candidates:
            losses[part] = (current_alpha - alpha_without[part]) / savings[part]
        best = min(candidates, key=lambda part: losses[part])
        skipped |= {best}
        current_alpha = alpha_without[best]
        del losses[best]
        yield best
