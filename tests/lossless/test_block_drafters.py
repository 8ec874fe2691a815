"""DSpark's verification length, trees from one block, and DFlash2's selector, all enumerated."""

import copy
from itertools import accumulate
from operator import mul

import pytest
import torch

import specdec_lab as sl
from specdec_lab.heads.block_drafters import DFlashDrafter, DSparkDrafter
from tests.drafters.published import RECORDED
from tests.lossless.distributions import distance, enumerated_distribution, target_distribution
from tests.tiny import linear_costs
from tests.trained import untrained

P = [0.7, 0.3]
PROMPT = [0, 1]


class Retrospective(DSparkDrafter):
    """Draws the whole chain, and then keeps the length with the most tokens for its cost."""

    def _chain(self, block, context):
        chain = yield from DFlashDrafter._chain(self, block, context)
        previous = torch.tensor([context.tokens[-1], *chain.tokens[:-1]])
        survivals = accumulate(self.model.confidence(previous, block.states).tolist(), mul)
        costs = self._cost_model.draft_token_costs()
        gains = [0, *accumulate(each - cost for each, cost in zip(survivals, costs, strict=False))]
        return chain.pruned(gains.index(max(gains)))


def enumerate_runs(target, drafter, length=4, **options):
    """The distance from the target's distribution, and the lengths of each step's drafts."""
    lengths = set()

    def generate():
        run = sl.generate(
            target, PROMPT, drafter=drafter, max_new_tokens=length, temperature=1.0, **options
        )
        lengths.add(tuple(step.proposed for step in run.steps[1:3]))
        return run.tokens

    expected = target_distribution(lambda _: torch.tensor(P).double().log(), PROMPT, length)
    return distance(enumerated_distribution(generate), expected), lengths


def confident_after_zero(drafter_class, target, extra, k=2):
    """Its confidence is 0.9 after token 0, and 0.1 after token 1."""
    weights = untrained("dspark", target)
    drafter = drafter_class(target, k, weights=weights, costs=linear_costs(extra=extra))
    drafter.model.confidence = lambda previous, states: 0.9 - 0.8 * previous
    return drafter


@pytest.mark.parametrize("verification", ["token", "block"])
@pytest.mark.parametrize("on_device", [False, True])
def test_the_scheduled_length_varies_and_is_lossless(on_device, verification):
    target = sl.ToyModel(P)
    target.on_device = on_device
    drafter = confident_after_zero(DSparkDrafter, target, extra=0.15)
    error, lengths = enumerate_runs(target, drafter, length=5, verification=verification)
    assert error < 1e-6
    # The device goes by the step before, so there it is the second draft that varies.
    assert {each[-1 if on_device else 0] for each in lengths} >= {1, 2}


def test_a_retrospective_search_is_biased():
    """It must see a gain past a loss, so the first draft token is made to fall just short."""
    target = sl.ToyModel(P)
    errors = {}
    for drafter_class in DSparkDrafter, Retrospective:
        drafter = confident_after_zero(drafter_class, target, extra=0)
        drafter.start = with_token_costs(drafter, [0.95, 0.2])
        errors[drafter_class], _ = enumerate_runs(target, drafter)
    assert errors[DSparkDrafter] < 1e-6
    assert errors[Retrospective] > 0.01


def with_token_costs(drafter, costs):
    def start(context):
        fresh = type(drafter).start(drafter, context)
        fresh._cost_model.draft_token_costs = lambda: costs
        return fresh

    return start


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_tree_from_one_block_is_lossless(method, on_device):
    target = sl.ToyModel(P)
    target.on_device = on_device
    drafter = sl.make_drafter(method, target, weights=untrained(method, target), width=2, budget=4)
    error, lengths = enumerate_runs(target, drafter)
    assert error < 1e-6
    assert {first for first, *_ in lengths} == {4}


def test_a_selectors_candidates_are_lossless():
    target = sl.load(RECORDED / "target", dtype="float32")
    drafter = sl.make_drafter("dflash", target, weights=RECORDED / "dflash2-window")
    options = {"temperature": 3.0, "top_k": 2}

    def generate():
        return sl.generate(target, PROMPT, drafter=drafter, max_new_tokens=4, **options).tokens

    expected = target_distribution(lambda ids: target.score(ids)[-1], PROMPT, 4, **options)
    assert distance(enumerated_distribution(generate), expected) < 1e-5


@pytest.mark.parametrize("k", [1, 4, 7])
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_step_has_one_draft_pass_whatever_k_is(method, k):
    target = sl.ToyModel(P)
    options = {"schedule": False} if method == "dspark" else {}
    drafter = sl.make_drafter(method, target, weights=untrained(method, target), k=k, **options)
    step = sl.generate(target, PROMPT, drafter=drafter, max_new_tokens=20).steps[1]
    assert step.proposed == k
    assert [forward.model for forward in step.passes] == [method, target.name]


def test_dspark_verifies_less_as_the_batch_grows():
    target = sl.ToyModel(P)
    network = copy.deepcopy(untrained("dspark", target))
    network.confidence_head.proj.weight.zero_()
    network.confidence_head.proj.bias.fill_(1.0)
    drafter = sl.make_drafter("dspark", target, weights=network, costs=linear_costs(widest=16))
    lengths = []
    for size in 1, 16:
        runs = sl.generate_batch(target, [PROMPT] * size, drafter=drafter, max_new_tokens=12)
        lengths.append(runs[-1].steps[1].proposed)
    assert lengths[0] == 7
    assert lengths[1] < 2
