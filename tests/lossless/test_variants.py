"""The exact distribution and the greedy text, for options that the shared suite does not set."""

import dataclasses

import pytest
import torch

import specdec_lab as sl
from specdec_lab.drafters import hierarchical
from tests.lossless import toy_cases
from tests.lossless.distributions import distance
from tests.lossless.toy_cases import (
    distribution_of,
    module,
    module_distribution,
    toy,
    toy_distribution,
)
from tests.lossless.variants import SETTINGS, VARIANTS, make
from tests.tiny import PROMPT, noisy_copy, random_adapter, reference, tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("variant", [*VARIANTS, "escalating"])
def test_exact_distribution(variant):
    target = toy(0)
    distribution = distribution_of(target, make(variant, target, toy(1), toy(2)), 5, **SETTINGS)
    assert distance(distribution, toy_distribution(target, 5, **SETTINGS)) < 1e-6


@pytest.mark.parametrize("variant", [*VARIANTS, "escalating"])
def test_greedy_text(variant, backend):
    source = tiny()
    modules = source, noisy_copy(source, 0.01), noisy_copy(source, 0.03, seed=2)
    target, middle, small = (sl.load(each, backend=backend) for each in modules)
    run = sl.generate(
        target, PROMPT, drafter=make(variant, target, middle, small), max_new_tokens=40
    )
    assert run.tokens == reference(source, PROMPT, 40)
    assert 0 < run.accepted < run.proposed


def test_handing_up_the_smallest_models_q_is_caught(monkeypatch):
    honest = hierarchical.score_and_verify

    def with_the_lowest_q(draft, *rest):
        outcome = yield from honest(draft, *rest)
        qs = [draft.nodes[node].q for node in outcome.path]
        return dataclasses.replace(outcome, target_probs=qs + outcome.target_probs[len(qs) :])

    monkeypatch.setattr(hierarchical, "score_and_verify", with_the_lowest_q)
    target = toy(0)
    distribution = distribution_of(
        target, make("three tiers", target, toy(1), toy(2)), 5, **SETTINGS
    )
    assert distance(distribution, toy_distribution(target, 5, **SETTINGS)) > 0.02


@pytest.mark.parametrize("sizes", [(2, 3, 2), (3, 2, 3)])
def test_tiers_with_padded_vocabularies(sizes):
    tables = [torch.arange(1.0, size + 1).roll(tier).double() for tier, size in enumerate(sizes)]
    target, middle, small = (sl.ToyModel(table / table.sum()) for table in tables)
    distribution = distribution_of(
        target, make("three tiers", target, middle, small), 4, temperature=1.0
    )
    truth = toy_cases.target_distribution(
        lambda _: target.table.log(), toy_cases.PROMPT, 4, temperature=1.0
    )
    assert distance(distribution, truth) < 1e-6


@pytest.mark.parametrize("way", ["exit_layer", "skip", "adapter"])
def test_exact_distribution_of_self_drafts(way):
    source, settings = module(0, layers=2), {"temperature": 1.0, "top_k": 2}
    target = sl.load(source)
    choice = {"exit_layer": 1, "skip": [(0, "attention")], "adapter": random_adapter(target)}[way]
    distribution = distribution_of(
        target, sl.make_drafter("self", target, **{way: choice}), **settings
    )
    assert distance(distribution, module_distribution(source, **settings)) < 1e-4


def test_exact_distribution_with_a_full_suffix_store():
    target, drafter = toy(0), sl.SuffixDrafter(shared=True)
    for seed in range(8):
        sl.generate(target, [0, 1], drafter=drafter, max_new_tokens=6, temperature=2, seed=seed)
    drafter.shared = False  # a replay needs the same random numbers, so the store must not grow
    options = {"drafter": drafter, "max_new_tokens": 4, "temperature": 1.0}
    runs = [sl.generate(target, toy_cases.PROMPT, seed=seed, **options) for seed in range(30)]
    assert any(step.count("rejected") > 1 for run in runs for step in run.steps)  # so, siblings
    distribution = distribution_of(target, drafter, temperature=1.0)
    assert distance(distribution, toy_distribution(target, temperature=1.0)) < 1e-6
