"""A row of a batch says what it would have said alone, whatever the method."""

from collections import Counter

import pytest

import specdec_lab as sl
from tests.lossless.distributions import marginal, p_value
from tests.lossless.toy_cases import PROMPT, toy, toy_distribution
from tests.tiny import noisy_copy, reference, tiny

pytestmark = pytest.mark.slow

RAGGED = [[5], [9, 8, 7, 6, 5], list(range(20, 37)), [1, 2] * 3, [40, 41]]
BUDGETS = [12, 3, 12, 0, 9]


def test_each_greedy_row_equals_its_solo_run(make, backend):
    source = tiny()
    target, draft = (sl.load(each, backend=backend) for each in (source, noisy_copy(source)))
    end = reference(source, RAGGED[2], 4)[-1]  # so one row ends early, and it is the pad id too
    options = {"eos_token_id": end, "drafter": make(target, draft, k=3)}
    runs = sl.generate_batch(target, RAGGED, batch_size=3, max_new_tokens=BUDGETS, **options)
    assert [run.tokens for run in runs] == [
        reference(source, prompt, budget, eos_token_id=end, pad_token_id=end) if budget else []
        for prompt, budget in zip(RAGGED, BUDGETS, strict=True)
    ]
    assert runs[2].finish_reason == "eos"
    assert max(step.passes[-1].batch for run in runs for step in run.steps[1:]) == 3


def test_each_sampled_row_is_its_solo_run_with_that_seed(make, method):
    # These follow the load, so only the distribution is the same.
    if method in ("adaptive", "auto", "dspark"):
        return check_distribution(make(toy(0), toy(1), k=2))
    source = tiny(vocab_size=9)
    target, prompts = sl.load(source), [[1], [2, 3, 2, 3], [4, 5, 6]]
    options = {"drafter": make(target, sl.load(noisy_copy(source)), k=3), "temperature": 1.0}
    options |= {"max_new_tokens": 10, "top_p": 0.9}
    runs = sl.generate_batch(target, prompts, batch_size=2, seed=[7, 8, 9], **options)
    solo = [sl.generate(target, p, seed=7 + at, **options) for at, p in enumerate(prompts)]
    assert [run.tokens for run in runs] == [run.tokens for run in solo]
    return None


def check_distribution(drafter):
    options = {"drafter": drafter, "max_new_tokens": 4, "temperature": 1.0, "seed": 0}
    runs = sl.generate_batch(toy(0), [PROMPT] * 400, batch_size=2, **options)
    counts, distribution = (
        Counter(tuple(run.tokens) for run in runs),
        toy_distribution(toy(0), temperature=1.0),
    )
    assert sum(run.tested for run in runs) > 300
    assert p_value(marginal(counts, slice(1, 4)), marginal(distribution, slice(1, 4))) > 0.001, (
        "biased"
    )


def test_the_distribution_test_rejects_resampling_from_p(monkeypatch):
    monkeypatch.setattr("specdec_lab.verify.residual", lambda p, q: p)
    with pytest.raises(AssertionError, match="biased"):
        check_distribution(sl.ModelDrafter(sl.ToyModel([0.6, 0.2, 0.2]), 2))
