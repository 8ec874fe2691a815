"""The exact distribution of the device's sampler and verifier, which take uniform numbers.

A toy with `on_device` set runs that same tensor code on the CPU.
"""

import copy

import pytest
import torch

import specdec_lab as sl
from specdec_lab.gpu import step
from specdec_lab.gpu import verify as rules
from specdec_lab.models.device import Uniforms
from tests.lossless import grammar_cases, variants
from tests.lossless.distributions import distance
from tests.lossless.toy_cases import (
    SETTINGS,
    distribution_of,
    module,
    module_distribution,
    sharp,
    toy,
    toy_distribution,
)
from tests.tiny import linear_costs

pytestmark = pytest.mark.slow

TOLERANCE = 1e-5  # float32
CHAIN = sl.ModelDrafter(sharp(1), 2)


def on_device(model):
    model = copy.copy(model)
    model.on_device = True
    return model


def error(drafter, length=4, verification="token", **settings):
    target, settings = on_device(toy(0)), {"temperature": 1.0} | settings
    distribution = distribution_of(target, drafter, length, verification=verification, **settings)
    return distance(distribution, toy_distribution(target, length, **settings))


def test_every_method(make):
    target, settings = on_device(toy(0)), SETTINGS[1] | {"repetition_penalty": 1.5}
    distribution = distribution_of(target, make(target, toy(1), k=2), **settings)
    assert distance(distribution, toy_distribution(target, **settings)) < TOLERANCE


def test_every_method_through_static_caches(make):
    source, settings = module(0, vocab_size=2), {"temperature": 0.7, "repetition_penalty": 1.3}
    target, draft = (sl.load(each, compiled=True) for each in (source, module(1, vocab_size=2)))
    target.on_device = True
    distribution = distribution_of(target, make(target, draft, k=2), **settings)
    assert distance(distribution, module_distribution(source, **settings)) < 1e-4


def test_every_method_under_a_grammar(make):
    target, settings = on_device(grammar_cases.speller(0)), {"temperature": 1.0, "top_k": 2}
    drafter = make(target, grammar_cases.speller(1), k=2)
    distribution = grammar_cases.distribution_of(target, drafter, grammar_cases.GRAMMAR, **settings)
    assert (
        distance(distribution, grammar_cases.constrained_distribution(target, 4, **settings))
        < TOLERANCE
    )


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        pytest.param(CHAIN, {}, id="chain"),
        pytest.param(CHAIN, SETTINGS[2], id="top-p"),
        pytest.param(CHAIN, {"verification": "block"}, id="block"),
        pytest.param(
            sl.ModelDrafter(sharp(1), 3),
            {"verification": "block", "length": 5, "top_k": 2},
            id="longer block",
        ),
        pytest.param(sl.TreeDrafter(sharp(1), shape=[3]), {}, id="three siblings"),
        pytest.param(sl.TreeDrafter(sharp(1), shape=[2, 2]), {"top_k": 2}, id="two levels"),
        pytest.param(sl.TreeDrafter(sharp(1), shape=[2, 2], sampled=False), {}, id="certain"),
        pytest.param(
            sl.AutoDrafter(sharp(1), linear_costs(0.05, 0.1, widest=4)),
            {"top_k": 2},
            id="sampled and certain",
        ),
    ],
)
def test_every_rule(drafter, options):
    assert error(drafter, **options) < TOLERANCE


def test_three_tiers():
    target = on_device(toy(0))
    drafter = variants.make("three tiers", target, on_device(toy(1)), toy(2))
    assert error(drafter, 5, **variants.SETTINGS) < TOLERANCE


def test_resampling_from_p_is_caught(monkeypatch):
    for where in step, rules:
        monkeypatch.setattr(where, "residual", lambda p, q: p)
    assert error(CHAIN, 3) > 0.01
    assert error(CHAIN, 3, verification="block") > 0.01
    assert error(sl.TreeDrafter(sharp(1), shape=[2]), 3) > 0.01


def test_a_number_that_is_used_twice_is_caught(monkeypatch):
    verify = step.verify_chain

    def first_coin_as_the_dart(tokens, p, q, accept_uniforms, token_uniform):
        return verify(tokens, p, q, accept_uniforms, accept_uniforms[torch.tensor([0])])

    monkeypatch.setattr(step, "verify_chain", first_coin_as_the_dart)
    assert error(CHAIN) > 0.01


def test_putting_back_a_number_that_was_used_is_caught():
    class Careless(sl.NgramDrafter):
        def start(self, context):
            put_back = context.sampler.put_back
            context.sampler.put_back = lambda uniforms, used: put_back(uniforms, used - 1)
            return super().start(context)

    assert error(Careless(2)) > 0.01


def test_draw_and_below_change_just_where_the_enumeration_assumes():
    count = 2**12
    grid = Uniforms(torch.arange(count) / count)
    probs = torch.tensor([0, 1 / 8, 0, 1 / 2, 3 / 8, 0])
    for scale in 1, 2**-10:  # a residual need not sum to 1
        drawn = grid.draw(scale * probs.expand(count, -1))
        assert drawn.tolist() == torch.arange(6).repeat_interleave((count * probs).long()).tolist()
    assert [int(grid.below(torch.tensor(x)).sum()) for x in (0, 0.25, 3)] == [0, count / 4, count]
    assert Uniforms(torch.tensor([1 - 2**-24])).draw(probs[None]) == 4
