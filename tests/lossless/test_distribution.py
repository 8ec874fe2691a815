"""Sampled text follows the target's distribution, through the real loop and caches.

The first token comes from the prompt's pass, so four are generated: three are then speculated.
"""

from collections import Counter

import pytest
import torch

import specdec_lab as sl
from specdec_lab import verify
from tests.lossless.distributions import distance, marginal, p_value
from tests.lossless.kinds import one_of_each_kind
from tests.lossless.toy_cases import (
    PROMPT,
    SETTINGS,
    distribution_of,
    module,
    module_distribution,
    toy,
    toy_distribution,
)
from tests.tiny import TreeDrafter

SEEDS = 500
P, Q = [0.1, 0.6, 0.3], [0.5, 0.3, 0.2]


def second_token_distribution(p, drafter_for, **settings):
    target = sl.ToyModel(p)
    distribution = distribution_of(target, drafter_for(target), 3, temperature=1.0, **settings)
    return [marginal(distribution, slice(1, 2))[(token,)] for token in range(len(p))]


def sampled_p_value(source, target, drafter, samples):
    options = {"drafter": drafter, "max_new_tokens": 4, "temperature": 1.0}
    counts = Counter(
        tuple(sl.generate(target, PROMPT, seed=seed, **options).tokens) for seed in range(samples)
    )
    distribution = module_distribution(source, temperature=1.0)
    return min(
        p_value(marginal(counts, at), marginal(distribution, at)) for at in (slice(3), slice(1, 4))
    )


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_exact_distribution_on_tables(make, settings):
    target = toy(0)
    distribution = distribution_of(target, make(target, toy(1), k=2), **settings)
    assert distance(distribution, toy_distribution(target, **settings)) < 1e-6


@pytest.mark.slow
def test_exact_distribution_through_real_caches(make, backend):
    source, settings = module(0), SETTINGS[1] | {"repetition_penalty": 1.3}
    target, draft = sl.load(source, backend=backend), sl.load(module(1), backend=backend)
    distribution = distribution_of(target, make(target, draft, k=2), **settings)
    assert distance(distribution, module_distribution(source, **settings)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["draft", "hierarchical", "ngram", "tree"])
def test_distribution_over_seeds(make):
    source = module(0)
    target = sl.load(source)
    assert sampled_p_value(source, target, make(target, sl.load(module(1)), k=2), SEEDS) > 0.001


@pytest.mark.slow
def test_both_tests_reject_resampling_from_p(monkeypatch):
    monkeypatch.setattr(verify, "residual", lambda p, q: p)
    source = module(0)
    assert (
        sampled_p_value(source, sl.load(source), sl.ModelDrafter(sl.load(module(1)), 2), SEEDS)
        < 1e-4
    )
    biased = second_token_distribution(P, lambda _: sl.ModelDrafter(sl.ToyModel(Q)))
    assert biased == pytest.approx([0.14, 0.54, 0.32])


@pytest.mark.parametrize(
    ("p", "q", "settings", "expected"),
    [
        (P, Q, {}, P),
        (P, Q, {"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ([0.4, 0.6], [0.6, 0.4], {}, [0.4, 0.6]),
        ([0.0, 0.5, 0.5], [1.0, 0.0, 0.0], {}, [0, 0.5, 0.5]),
        (P, P, {}, P),
    ],
)
@one_of_each_kind
def test_known_tables(make, p, q, settings, expected):
    distribution = second_token_distribution(
        p, lambda target: make(target, sl.ToyModel(q), k=2), **settings
    )
    assert distribution == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("target_size", "draft_size"), [(2, 3), (3, 2)])
def test_exact_distribution_with_padded_vocabularies(make, target_size, draft_size):
    source = module(0, target_size)
    target = sl.load(source)
    distribution = distribution_of(
        target, make(target, sl.load(module(1, draft_size)), k=2), 3, temperature=1.0
    )
    assert distance(distribution, module_distribution(source, 3, temperature=1.0)) < 1e-4


def test_an_argmax_draft_token_is_a_point_mass():
    class Argmax(sl.Drafter):
        def propose(self, context):
            return sl.Draft.chain([0, 0])

    assert second_token_distribution([0.4, 0.6], lambda _: Argmax()) == pytest.approx([0.4, 0.6])
    assert (
        sl.generate(sl.ToyModel([0.4, 0.6]), [0], drafter=Argmax(), max_new_tokens=5).tokens
        == [1] * 5
    )


def test_dropping_a_draft_token_for_its_low_q_is_caught():
    class Timid(sl.Drafter):
        def propose(self, context):
            draft, q = sl.Draft(), torch.tensor(Q, dtype=torch.float64)
            if q[token := context.sampler.pick(q)] >= 0.25:
                draft.add(token, q)
            return draft

    assert second_token_distribution(P, lambda _: Timid()) == pytest.approx([0.12, 0.72, 0.16])


@pytest.mark.parametrize(("sampled", "length"), [(True, 3), (False, 4)])
def test_exact_distribution_on_trees(sampled, length):
    target, settings = toy(0), {"temperature": 1.0, "repetition_penalty": 1.5}
    distribution = distribution_of(target, TreeDrafter(toy(1), sampled), length, **settings)
    assert distance(distribution, toy_distribution(target, length, **settings)) < 1e-6
