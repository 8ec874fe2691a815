"""The method `eagle`: a tree from one layer that reads the target's hidden states (lesson 09).

The layer is dressed as a draft model, so growing the tree is lesson 08's code.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch

from specdec_lab.checks import real_number
from specdec_lab.draft import Context, Draft
from specdec_lab.drafters.eagle_network import MATCH, EagleNetwork, find_matches
from specdec_lab.drafters.learned import Source
from specdec_lab.drafters.short_head import ShortHead, for_drafting
from specdec_lab.drafters.tree import TreeDrafter
from specdec_lab.models.base import Model, Output, Request, Work
from specdec_lab.models.cache import Cache

DEPTH, WIDTH, BUDGET, LEAST_CHANCE = 6, 4, 5, 0.05


class EagleCache(Cache):
    def __init__(self, owner: "EagleModel") -> None:
        super().__init__(owner)
        empty = torch.zeros(0, device=owner.device)
        self.memory = self.thoughts = empty  # a row for each slot, and stale ones after those
        self.recent = empty.long()  # each slot's token, and the MATCH before it
        # What the target gave each position. Nothing comes before the first.
        self.given = torch.zeros(1, owner.network.width, device=owner.device)


class EagleModel(Model):
    backend = "eagle"

    def __init__(self, target: Model, network: EagleNetwork) -> None:
        self.name, self.device, self._embed = "eagle", target.device, target.embed
        self.vocab_size, self.max_positions = target.vocab_size, target.max_positions
        self.network = for_drafting(network, target.device)
        self._lm_head = ShortHead(target, network.shortlist)

    def new_cache(self, capacity: int = 0) -> EagleCache:
        return EagleCache(self)

    def _forward(self, request: Request, start: int) -> Output:
        cache, network, last = request.cache, self.network, request.last or len(request.tokens)
        assert isinstance(cache, EagleCache)
        if cache.positions[start] < len(cache.given):  # the text itself
            before = cache.given[start : len(cache)]
        else:
            before = network.guessed(cache.thoughts[cache.parents[start:]])
        x, memory = network.slots(before, self._embed(request.tokens).to(self.device))
        recent = torch.tensor(
            [cache.ancestry(slot, MATCH + 1, -1) for slot in range(start, len(cache))]
        )
        cache.memory = torch.cat([cache.memory[:start], memory])
        cache.recent = torch.cat([cache.recent[:start], recent.to(self.device)])

        positions = torch.tensor(cache.positions)
        age = (positions[-last:, None] - positions).where(cache.mask(len(cache) - last), -1)
        matches = find_matches(cache.recent[-last:], cache.recent)
        thoughts = network(x[-last:], cache.memory, age.to(self.device), matches)
        cache.thoughts = torch.cat([cache.thoughts[:start], x[:-last], thoughts])  # x fills gaps
        text = cache.tokens[: len(cache.given)]  # q must not depend on other branches' guesses
        return Output(self._lm_head(network.for_head(thoughts), text))


class EagleDrafter(TreeDrafter):
    """The `budget` likeliest guesses within `k` levels, of those likelier than `least_chance`."""

    model: EagleModel
    _target_cache: Cache

    def __init__(
        self,
        target: Model,
        k: int = DEPTH,
        *,
        weights: EagleNetwork | Source | None = None,
        width: int = WIDTH,
        budget: int = BUDGET,
        least_chance: float = LEAST_CHANCE,
    ) -> None:
        self.least_chance = real_number("least_chance", least_chance, maximum=1)
        network = EagleNetwork.find(target, weights)
        super().__init__(EagleModel(target, network), k, width=width, budget=budget)
        self.hidden_layers = network.layers

    @classmethod
    def build(cls, target: Model, drafts: Sequence[Model], **options: Any) -> Self:
        return cls(target, **options)

    def start(self, context: Context) -> Self:
        self.model.network.require_target(context.target)
        fresh = super().start(context)
        fresh._target_cache = context.cache
        return fresh

    @torch.inference_mode()
    def observe(self, draft: Draft, path: list[int], output: Output) -> None:
        cache = self._reader.cache
        assert isinstance(cache, EagleCache)
        states = output.kept_states(self.hidden_layers, len(draft.nodes), path)
        earlier = cache.given[: 1 + len(self._target_cache) - len(states)]
        cache.given = torch.cat([earlier, self.model.network.given(states.to(earlier.device))])
        # Accepted guesses were read with guessed states, and are read again with the true ones.
        cache.truncate(len(earlier))

    def propose(self, context: Context) -> Work[Draft]:
        cache = self._reader.cache
        assert isinstance(cache, EagleCache)
        cache.given = cache.given[: 1 + len(context.cache)]
        if len(cache.given) < len(context.tokens):
            return Draft()  # in a hierarchy, the target may not have read all of the text yet
        return (yield from super().propose(context))
