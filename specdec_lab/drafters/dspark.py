"""The method `dspark`: DFlash with a Markov head, and only as long a draft as pays (lesson 17).

A draft token's survival probability is the product of the confidences up to it. The token is worth
verifying if that is above the marginal cost of verifying it, which `CostModel` gives in tokens.

Sampling stays exact only if a token's value has no effect on whether it is verified. The next
token's confidence does depend on that value. So drafting stops at the first token that does not
pay, and never looks past it.
"""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import mul
from typing import Self

import torch

from specdec_lab.costs import Costs, extend_until_compute_bound, time_passes
from specdec_lab.device.pending import PendingChain
from specdec_lab.draft import Context, Draft
from specdec_lab.drafters.common.calibration import AcceptanceCalibrator
from specdec_lab.drafters.common.chain import draw_token
from specdec_lab.drafters.common.cost_model import CostModel
from specdec_lab.drafters.dflash import DFlashDrafter
from specdec_lab.drafters.networks.block_model import Block
from specdec_lab.drafters.networks.block_network import BlockNetwork
from specdec_lab.drafters.networks.weights_file import Source
from specdec_lab.models.base import Model, Output, Work


class DSparkDrafter(DFlashDrafter):
    """Up to `k` draft tokens, and as many as pay by `costs`, which are measured if not given.

    With `schedule=False`, or a head without a confidence head, all `k` are verified. A tree is not
    scheduled either.
    """

    method = "dspark"
    _cost_model: CostModel
    _calibrator: AcceptanceCalibrator
    _confidences: list[float]  # of the latest draft, uncalibrated

    def __init__(
        self,
        target: Model,
        k: int | None = None,
        *,
        weights: BlockNetwork | Source | None = None,
        schedule: bool = True,
        costs: Costs | None = None,
        width: int = 1,
        budget: int | None = None,
        min_probability: float = 0.0,
        check_name: bool = True,
        int8: bool = True,
    ) -> None:
        if not (costs is None or (isinstance(costs, Costs) and 1 in costs.target_seconds)):
            raise TypeError("costs must come from measure_costs. Or let make_drafter measure them.")
        super().__init__(
            target,
            k,
            weights=weights,
            width=width,
            budget=budget,
            min_probability=min_probability,
            check_name=check_name,
            int8=int8,
        )
        has_confidence = self.model.network.confidence_head is not None
        is_scheduled = schedule and has_confidence and self.is_chain and self.k > 0
        self.costs = (costs or self._measure_costs(target)) if is_scheduled else None

    def _measure_costs(self, target: Model) -> Costs:
        widest = min(self.k + 1, target.max_positions - 1)
        passes = [(target, range(1, widest + 1)), (self.model, [widest])]
        verification, drafting = time_passes(passes, repeats=3)
        return extend_until_compute_bound(Costs(drafting[widest], verification), target)

    def start(self, context: Context) -> Self:
        fresh = super().start(context)
        if self.costs:
            fresh._cost_model = CostModel(self.costs)
        fresh._calibrator = AcceptanceCalibrator()
        fresh._confidences = []
        return fresh

    def propose(self, context: Context) -> Work[Draft]:
        if self.costs:
            self._cost_model.set_batch_size(context.load.sequences)
            if min(self._cost_model.draft_token_costs(), default=1) >= 1:
                return Draft()  # not even a certain token would pay, so the block is not run
        return (yield from super().propose(context))

    def _chain(self, block: Block, context: Context) -> Work[Draft]:
        if self.costs is None:
            return (yield from super()._chain(block, context))
        token_costs = self._cost_model.draft_token_costs()[: len(block.logits)]
        reads_tokens_early = context.sampler.reads_tokens_on_host or context.lossy_rule
        if context.target.on_device and not reads_tokens_early:
            return (yield from self._chain_on_device(block, context, token_costs))

        draft = Draft()
        history = list(context.tokens)
        survival = 1.0
        self._confidences = []
        for index, token_cost in enumerate(token_costs):
            previous = self._on_device(history[-1])
            confidence = float(self.model.confidence(previous, block.states[index : index + 1]))
            survival *= self._calibrated(confidence)
            if survival <= token_cost:  # decided before the token is drawn
                break
            token, q, _ = draw_token(self._logits(block, index, previous), history, context)
            draft.add(token, q)
            history.append(token)
            self._confidences.append(confidence)
        return draft

    def _chain_on_device(
        self, block: Block, context: Context, token_costs: Sequence[float]
    ) -> Work[Draft]:
        """Reading this step's confidences would stall the GPU, so the last step's set the length.

        This step's come to the host with the verdicts. One token at least is verified for that.
        """
        survivals = accumulate(map(self._calibrated, self._confidences), mul)
        pairs = zip(survivals, token_costs, strict=False)
        paying = len(list(takewhile(lambda pair: pair[0] > pair[1], pairs)))
        length = max(1, paying) if self._confidences else len(block.logits)

        chain = yield from super()._chain(block, context)
        assert isinstance(chain, PendingChain)
        assert chain.pending is not None
        previous = torch.cat([self._on_device(context.tokens[-1]), chain.pending[:-1]])
        chain.confidences = self.model.confidence(previous, block.states)
        chain.pending = chain.pending[:length]
        chain.q = chain.q[:length]
        return chain

    def _calibrated(self, confidence: float) -> float:
        return min(1.0, self._calibrator.factor * confidence)

    def observe(self, draft: Draft, path: list[int], output: Output) -> None:
        super().observe(draft, path, output)
        if self.costs is None:
            return
        if isinstance(draft, PendingChain):
            self._confidences = list(draft.confidences_on_host)
        tested = min(len(path) + 1, len(draft.nodes))
        for index, confidence in enumerate(self._confidences[:tested]):
            self._calibrator.record(confidence, accepted=index < len(path))
        self._calibrator.decay()
        self._cost_model.record_step(
            len(path) + 1, len(draft.nodes), draft_passes=bool(draft.nodes)
        )
