"""Faults that are easy to make at the edges of a block. A twin has the target's own weights."""

from functools import cache

import pytest
import torch

import specdec_lab as sl
from scripts.gpu.synthetic import byte_tokenizer
from tests.tiny import PROMPT, noisy_copy, reference, tiny, word_tokenizer

pytestmark = pytest.mark.slow


@cache
def load_twin(backend, vocab_size=64):
    return sl.load(tiny(vocab_size=vocab_size), tokenizer=word_tokenizer(), backend=backend)


@cache
def plain_text(prompt, count, vocab_size=64, **options):
    return reference(tiny(vocab_size=vocab_size), list(prompt), count, **options)


@pytest.fixture
def twin(backend):
    return load_twin(backend)


def test_an_end_token_inside_a_block(make, twin):
    plain = sl.generate(twin, PROMPT, max_new_tokens=9).tokens
    for end in plain:
        options = {"drafter": make(twin, twin, k=5), "max_new_tokens": 20, "eos_token_id": [end]}
        run = sl.generate(twin, PROMPT, **options)
        assert (run.tokens, run.finish_reason) == (plain[: plain.index(end) + 1], "eos")
        assert [t for step in sl.stream(twin, PROMPT, **options) for t in step.tokens] == run.tokens


def test_a_stop_string_inside_a_block(make, twin):
    plain = sl.generate(twin, PROMPT, max_new_tokens=12).tokens
    stop = f"{plain[2]} w{plain[3]}"  # from the middle of the third token to the end of the fourth
    run = sl.generate(twin, PROMPT, drafter=make(twin, twin, k=8), max_new_tokens=12, stop=stop)
    assert (run.tokens, run.finish_reason) == (plain[:4], "stop")
    assert run.text == f"w{plain[0]} w{plain[1]} w"
    assert run.accepted <= 3


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_budget_is_met_exactly(make, twin, temperature):
    for budget in range(8):
        options = {"max_new_tokens": budget, "temperature": temperature, "seed": 0}
        run = sl.generate(twin, [1, 2] * 5, drafter=make(twin, twin, k=5), **options)
        assert (len(run.tokens), run.finish_reason) == (budget, "length")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("draft_positions", [32, 30, 8])
def test_drafting_stays_inside_both_contexts(make, kind, draft_positions):
    source, prompt = tiny(kind, max_position_embeddings=32), list(range(29))
    target, draft = sl.load(source), sl.load(tiny(kind, max_position_embeddings=draft_positions))
    run = sl.generate(target, prompt, drafter=make(target, draft, k=5), max_new_tokens=3)
    assert run.tokens == reference(source, prompt, 3)


@pytest.mark.parametrize(("target_size", "draft_size"), [(64, 72), (72, 64)])
def test_padded_vocabularies(make, backend, target_size, draft_size):
    target, draft = (load_twin(backend, size) for size in (target_size, draft_size))
    prompt = (*PROMPT, target_size - 1)
    run = sl.generate(target, prompt, drafter=make(target, draft, k=4), max_new_tokens=24)
    assert run.tokens == plain_text(prompt, 24, target_size)


def test_penalties_apply_at_draft_positions(make, twin):
    prompt = (4, 7) * 4
    options = {"max_new_tokens": 40, "repetition_penalty": 1.5}
    run = sl.generate(twin, prompt, drafter=make(twin, twin, k=5), **options)
    assert run.tokens == plain_text(prompt, 40, repetition_penalty=1.5)
    assert run.tokens != plain_text(prompt, 40)


@pytest.mark.parametrize("temperature", [1e-6, 1e-300])
def test_a_very_low_temperature_is_greedy(make, twin, temperature):
    options = {"max_new_tokens": 12, "temperature": temperature, "seed": 0}
    run = sl.generate(twin, PROMPT, drafter=make(twin, twin, k=4), **options)
    assert run.tokens == sl.generate(twin, PROMPT, max_new_tokens=12).tokens


def test_a_seed_fixes_the_text_and_spares_the_global_generator(make, twin):
    drafter = make(twin, sl.load(noisy_copy(tiny())), k=3)

    def sample(seed, disturbance):
        state = torch.manual_seed(disturbance).get_state()
        run = sl.generate(
            twin, PROMPT, drafter=drafter, max_new_tokens=16, temperature=1, seed=seed
        )
        assert torch.equal(state, torch.get_rng_state())
        return run.tokens

    assert sample(5, disturbance=1) == sample(5, disturbance=2) != sample(6, disturbance=1)


@pytest.mark.parametrize("k", range(5))
def test_a_character_split_across_steps(make, k):
    text, tokenizer = "añ世界🙂", byte_tokenizer()
    ids = tokenizer.encode(f">{text}")
    table = torch.eye(256)
    table[ids[:-1]] = torch.eye(256)[ids[1:]]  # recites the text, byte by byte
    twin = sl.ToyModel(table)
    twin.tokenizer = tokenizer
    steps = sl.stream(twin, ids[:1], drafter=make(twin, twin, k), max_new_tokens=len(ids) - 1)
    assert "".join(step.text for step in steps) == text


@pytest.mark.parametrize("calls", [1, 2, 3, 5, 8])
def test_the_same_objects_work_after_an_interrupt(make, twin, calls, monkeypatch):
    drafter, expected = make(twin, twin, k=3), plain_text(tuple(PROMPT), 20)
    forward, countdown = twin._forward_together, iter(range(calls - 1, -1, -1))

    def interrupted(requests, starts):
        output = forward(requests, starts)
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return output

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(twin, "_forward_together", interrupted)
        sl.generate(twin, [9, 8, 7], drafter=drafter, max_new_tokens=40)
    assert sl.generate(twin, PROMPT, drafter=drafter, max_new_tokens=20).tokens == expected


def test_one_drafter_serves_two_streams_at_once(make, twin):
    drafter, prompts = make(twin, twin, k=2), [PROMPT, [9, 8]]
    streams = [sl.stream(twin, prompt, drafter=drafter, max_new_tokens=16) for prompt in prompts]
    steps = [[], []]
    for turn in range(32):
        steps[turn % 2] += [step] if (step := next(streams[turn % 2], None)) else []
    assert [sl.Run(own).tokens for own in steps] == [plain_text(tuple(p), 16) for p in prompts]


def test_one_call_learns_nothing_from_another(make):
    source = tiny()
    target = sl.load(source)
    draft = sl.load(noisy_copy(source))
    later_prompt = [9, *PROMPT[-3:]]

    def verdicts(run):
        return [[(each.kind, each.token) for each in step.verdicts] for step in run.steps]

    def decode(drafter, prompt):
        return verdicts(sl.generate(target, prompt, drafter=drafter, max_new_tokens=16))

    expected = decode(make(target, draft, 3), later_prompt)
    used = make(target, draft, 3)
    decode(used, PROMPT)
    assert decode(used, later_prompt) == decode(used, later_prompt) == expected
    options = {"drafter": used, "max_new_tokens": 16, "batch_size": 1}
    assert verdicts(sl.generate_batch(target, [later_prompt] * 2, **options)[1]) == expected


def test_a_drafter_that_rewrites_the_targets_cache_cannot_change_the_text():
    class Careless(sl.Drafter):
        def propose(self, context):
            context.cache.truncate(len(context.cache) - 1)
            context.target.score([1, 2], context.cache)
            return sl.Draft.chain([3])

    target = sl.load(tiny())
    run = sl.generate(target, PROMPT, drafter=Careless(), max_new_tokens=12)
    assert run.tokens == sl.generate(target, PROMPT, max_new_tokens=12).tokens
