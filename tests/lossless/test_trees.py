"""The exact distribution of trees and of block verification, deep enough for reranking to show."""

from fractions import Fraction

import pytest

import specdec_lab as sl
from specdec_lab import verify
from specdec_lab.drafters.common import trees as tree_growth
from specdec_lab.drafters.common.trees import Candidates, sample_without_replacement
from tests.lossless.distributions import distance, enumerated_distribution, target_distribution
from tests.lossless.toy_cases import distribution_of, sharp, toy, toy_distribution
from tests.tiny import linear_costs
from tests.trained import untrained

pytestmark = pytest.mark.slow


def error(drafter, length=4, **settings):
    target, settings = toy(0), {"temperature": 1.0} | settings
    verification = settings.pop("verification", "token")
    distribution = distribution_of(target, drafter, length, verification=verification, **settings)
    return distance(distribution, toy_distribution(target, length, **settings))


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"shape": [3]}, 4),
        ({"shape": [2, 2]}, 4),
        ({"shape": [2, 2], "sampled": False}, 5),
        ({"budget": 3, "width": 2}, 5),
        ({"budget": 4, "sampled": False}, 5),
    ],
    ids=str,
)
def test_trees(options, length):
    top_k = (
        2 if options in ({"budget": 3, "width": 2}, {"shape": [2, 2]}) else 3
    )  # fewer futures to enumerate
    assert error(sl.TreeDrafter(sharp(1), **options), length, top_k=top_k) < 1e-6


@pytest.mark.parametrize(("c", "extra"), [(0.05, 0.1), (0.3, 0.02), (None, 0.05)])
def test_auto_as_it_mixes_the_draft_and_lookup(c, extra):
    drafter = sl.AutoDrafter(c and sharp(1), linear_costs(c or 0, extra, widest=4))
    assert error(drafter, 5, top_k=2 if c == 0.05 else 3) < 1e-6


def test_auto_as_it_mixes_a_head_and_lookup():
    head = sl.make_drafter("mtp", toy(0), weights=untrained("mtp", toy(0)))
    drafter = sl.make_drafter("auto", toy(0), head=head, costs=linear_costs(0.02, 0.05, widest=4))
    assert error(drafter, 5, top_k=2) < 1e-6


def test_ranking_a_sampled_draft_token_by_its_own_q_is_caught(monkeypatch):
    honest = tree_growth.DraftTree.add_children

    def by_own_q(tree, parent, candidates):
        drawn = [next(candidates.draws) for _ in candidates.probabilities]
        probabilities = [float(drawn[0][1][token]) for token, _ in drawn]
        honest(tree, parent, Candidates(probabilities, iter(drawn)))

    monkeypatch.setattr(tree_growth.DraftTree, "add_children", by_own_q)
    assert error(sl.TreeDrafter(sharp(1), budget=2, width=2)) > 0.005


def test_a_sibling_that_claims_the_first_ones_q_is_caught(monkeypatch):
    def careless(q, sampler):
        return ((token, q) for token, _ in sample_without_replacement(q, sampler))

    monkeypatch.setattr("specdec_lab.drafters.common.trees.sample_without_replacement", careless)
    assert error(sl.TreeDrafter(sharp(1), shape=[2])) > 0.005


def test_block_verification_with_every_method(make):
    settings = {"verification": "block", "top_k": 2, "repetition_penalty": 1.3}
    assert error(make(toy(0), toy(1), k=2), **settings) < 1e-6


@pytest.mark.parametrize(
    "drafter",
    [
        sl.ModelDrafter(sharp(1), 3),
        sl.ModelDrafter(sharp(1), 3, confidence=0.4),
        sl.HierarchicalDrafter(toy(1), sl.ModelDrafter(sharp(2), 2), 3),
    ],
    ids=["chain", "stopping early", "hierarchy"],
)
def test_block_verification_on_longer_chains(drafter):
    settings = {"top_k": 2} if isinstance(drafter, sl.HierarchicalDrafter) else {}
    assert error(drafter, 5, verification="block", **settings) < 1e-6


def test_the_usual_residual_under_block_verification_is_caught(monkeypatch):
    residual = verify.residual
    monkeypatch.setattr(verify, "residual", lambda p, q: residual(p / p.sum(), q))
    assert error(sl.ModelDrafter(sharp(1), 2), 4, verification="block") > 0.001


@pytest.mark.parametrize(("rule", "kept"), [("token", Fraction(10, 9)), ("block", Fraction(11, 9))])
def test_the_example_of_sun_and_others(rule, kept):
    target, drafter = sl.ToyModel([1 / 3, 2 / 3]), sl.ModelDrafter(sl.ToyModel([2 / 3, 1 / 3]), 2)
    options = {"drafter": drafter, "max_new_tokens": 4, "temperature": 1, "verification": rule}
    counts = enumerated_distribution(
        lambda: [sl.generate(target, [0], **options).steps[1].count("accepted")]
    )
    assert sum(count * probability for (count,), probability in counts.items()) == pytest.approx(
        kept
    )
    texts = enumerated_distribution(lambda: sl.generate(target, [0], **options).tokens)
    assert distance(texts, target_distribution(lambda _: target.table.log(), [0], 4)) < 1e-6
