"""The suite that every method passes. A method joins by being registered in `sl.METHODS`."""

import copy
from collections import Counter

import pytest
import torch

import specdec_lab as sl
from tests.tiny import linear_costs
from tests.trained import NETWORKS, untrained


@pytest.fixture(params=list(sl.METHODS))
def method(request):
    return request.param


@pytest.fixture
def make(method):
    """Builds the method under test. Anything that one method needs beyond this goes here."""
    options = {
        "adaptive": {"costs": linear_costs()},
        "auto": {"costs": linear_costs(c=0.02, extra=0.1, widest=4)},
        "tree": {"width": 2, "budget": 3},
        **dict.fromkeys(NETWORKS, {"width": 2, "budget": 3, "min_probability": 0}),
        "dflash": {},  # a chain. Its tree is in `test_block_drafters.py`.
        "dspark": {"costs": linear_costs(extra=0.1)},  # so that some chains are cut short
        "lookahead": {"window": 3},
        "self": {"confidence": 0.2},
        "exact_match": {"confidence": 0},
        "intersection": {"confidence": 0},
    }.get(method, {})

    def build(target, draft, k, expected=None):
        if method == "lookahead" and not target.scores_trees:
            with pytest.raises(ValueError, match='cannot score exactly. Use "ngram"'):
                sl.make_drafter(method, target)
            return sl.NgramDrafter(k)
        weights = {"weights": untrained(method, target)} if method in NETWORKS else {}
        if expected and method in ("dflash", "dspark"):  # untrained, it hardly varies its tokens
            network = weights["weights"] = copy.deepcopy(weights["weights"])
            network.shortlist = torch.tensor(
                [token for token, _ in Counter(expected).most_common(2)]
            )
        return sl.make_drafter(method, target, drafts=[draft], k=k, **options | weights)

    return build


@pytest.fixture(params=["fast", "transformers"])
def backend(request):
    return request.param
