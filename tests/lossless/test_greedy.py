"""Greedy ids equal those of transformers' own `generate`, in float32."""

from functools import cache
from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import specdec_lab as sl
from specdec_lab.tools.profiles import SMALLEST
from tests.lossless.greedy_cases import (
    ARCHITECTURES,
    LENGTH,
    REAL_PROMPT,
    llama_pair,
    llama_reference,
)
from tests.lossless.kinds import KINDS, one_of_each_kind
from tests.tiny import PROMPT, TreeDrafter, noisy_copy, reference, tiny

# To a drafter, Qwen through transformers is no different from Llama through transformers.
OTHER_FAMILIES = [each for each in ARCHITECTURES[2:] if each[1] != "transformers"]


@cache
def tiny_pair(index):
    kind, backend, changes = ARCHITECTURES[index]
    source = tiny(kind, vocab_size=27, **changes)  # few words, so that lookup finds some again
    target, draft = (sl.load(each, backend=backend) for each in (source, noisy_copy(source)))
    return target, draft, reference(source, PROMPT, LENGTH)


def assert_kept_and_rolled_back(target, drafter, expected):
    run = sl.generate(target, PROMPT, drafter=drafter, max_new_tokens=LENGTH)
    assert run.tokens == expected
    assert 0 < run.accepted < run.proposed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "architecture"),
    [*product(sl.METHODS, ARCHITECTURES[:2]), *product(KINDS, OTHER_FAMILIES)],
    ids=str,
)
def test_tiny_models(make, architecture):
    target, draft, expected = tiny_pair(ARCHITECTURES.index(architecture))
    assert_kept_and_rolled_back(target, make(target, draft, 4, expected), expected)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_tiny_models_plainly_and_with_trees(architecture):
    target, draft, expected = tiny_pair(ARCHITECTURES.index(architecture))
    assert sl.generate(target, PROMPT, max_new_tokens=LENGTH).tokens == expected
    assert_kept_and_rolled_back(target, TreeDrafter(draft, sampled=False), expected)


@pytest.mark.slow
@one_of_each_kind
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    prompt=st.lists(st.integers(0, 63), min_size=1, max_size=12),
    k=st.integers(0, 9),
    budget=st.integers(1, 14),
    end=st.none() | st.integers(0, 63),
    penalty=st.sampled_from([1.0, 0.8, 1.5]),
)
def test_any_request(make, prompt, k, budget, end, penalty):
    _, target, draft = llama_pair()
    options = {"eos_token_id": end, "repetition_penalty": penalty}
    run = sl.generate(
        target, prompt, drafter=make(target, draft, k), max_new_tokens=budget, **options
    )
    assert run.tokens == llama_reference(tuple(prompt), budget, **options)
    assert run.finish_reason == ("eos" if run.tokens[-1] == end else "length")
    assert run.accepted <= run.tested <= run.proposed
    assert len(run.tokens) - run.accepted in (run.target_passes, run.target_passes - 1)


@pytest.fixture(
    scope="module",
    params=[(SMALLEST, SMALLEST, "int8"), ("openai-community/gpt2", "distilbert/distilgpt2", None)],
    ids=lambda names: names[0],
)
def real_pair(request):
    target_name, draft_name, quantize = request.param
    target = sl.load(target_name, dtype="float32")
    draft = sl.load(draft_name, dtype="float32", quantize=quantize)
    source = AutoModelForCausalLM.from_pretrained(target_name, dtype=torch.float32)
    expected = reference(source, target.encode(REAL_PROMPT), 24)
    assert sl.generate(target, REAL_PROMPT, max_new_tokens=24).tokens == expected
    return target, draft, expected


@pytest.mark.real
@one_of_each_kind
def test_real_models(make, real_pair):
    target, draft, expected = real_pair
    run = sl.generate(target, REAL_PROMPT, drafter=make(target, draft, k=3), max_new_tokens=24)
    assert run.tokens == expected
    assert run.text == target.tokenizer.decode(expected, skip_special_tokens=True)
    assert run.accepted > 0


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("method", ["draft", "tree", "auto", "lookahead"])
def test_speculation_repeats_a_quantised_target(method, quantize):
    source = tiny(initializer_range=0.1)
    target = sl.load(source, dtype="bfloat16", quantize=quantize)
    drafter = sl.make_drafter(method, target, drafts=[sl.load(source)])
    plain = sl.generate(target, PROMPT, max_new_tokens=40)
    assert target.exact and target.quantization == quantize
    assert sl.generate(target, PROMPT, drafter=drafter, max_new_tokens=40).tokens == plain.tokens
