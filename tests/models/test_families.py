"""Today's model families, each as a tiny random model. The oracle is transformers itself."""

import random

import pytest
import torch

import specdec_lab as sl
from specdec_lab.models import families, hardware
from specdec_lab.models.generic import MAX_REPLAY, InFloat32
from tests.models.families import (
    FAMILIES,
    MODEL_TYPES,
    WINDOW,
    MostlyRight,
    documented_rows,
    honours_a_tree,
    row_for,
    tiny_of,
)
from tests.tiny import PROMPT, noisy_copy, reference, reference_logits, tiny

pytestmark = pytest.mark.slow
HYBRIDS = ["qwen3_5_text", "lfm2"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_table_in_the_docs(model_type):
    row = row_for(model_type)
    assert row[2] == "yes", "its text is not transformers'"
    assert row == documented_rows()[model_type]


def test_every_family_that_gets_trees_is_in_the_table():
    assert families.TREE_MODELS <= documented_rows().keys() == set(MODEL_TYPES)


@pytest.mark.parametrize("model_type", sorted(families.TREE_MODELS))
def test_a_sliding_window_is_exact_past_its_width_or_ends_the_context(model_type):
    _, changes = FAMILIES[model_type]
    window = {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1}
    source = tiny(model_type, **changes | window)
    model = sl.load(source)
    if model_type in families.WINDOWED_MODELS:
        assert model.max_positions == 128 and honours_a_tree(model, source)
        assert sl.generate(model, PROMPT, max_new_tokens=12).tokens == reference(source, PROMPT, 12)
    else:
        assert model.max_positions == WINDOW


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_hybrids_cache_rolls_back_to_any_length(model_type):
    source = tiny_of(model_type)
    model = sl.load(source)
    cache = model.new_cache()
    rng = random.Random(0)
    for _ in range(40):
        cache.truncate(max(0, len(cache) - rng.choice([0, 0, 0, 1, 2, 3, 5, 30])))
        tokens = rng.choices(range(64), k=rng.choice([1, 1, 1, 2, 6, 11]))
        logits = model.score(tokens, cache)
        expected = reference_logits(source, cache.tokens)[-len(tokens) :]
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)


def test_a_hybrid_whose_drafts_are_all_rejected_replays_a_bounded_number_of_tokens():
    source = tiny_of("lfm2")
    expected = reference(source, PROMPT, 60)
    model = sl.load(source)
    widths = []
    source.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: widths.append(ids[0].numel())
    )
    run = sl.generate(model, PROMPT, drafter=sl.ModelDrafter(sl.load(tiny())), max_new_tokens=60)
    assert run.tokens == expected
    assert run.accepted < 5
    assert max(widths) <= MAX_REPLAY + 4 + 3
    assert len(widths) < 1.2 * run.target_passes


@pytest.mark.parametrize("method", ["ngram", "tree", "hierarchical"])
def test_methods_on_a_hybrid_in_a_batch(method):
    source = tiny_of("lfm2")
    target = sl.load(source)
    drafter = sl.make_drafter(method, target, drafts=[sl.load(noisy_copy(source, 0.02))])
    prompts = [PROMPT * 2, [7]]
    runs = sl.generate_batch(target, prompts, drafter=drafter, max_new_tokens=20)
    assert [run.tokens for run in runs] == [reference(source, prompt, 20) for prompt in prompts]


@pytest.mark.parametrize("options", [{}, {"exact": False}, {"compiled": True}], ids=str)
def test_smollm3_has_no_rope_in_some_layers_on_every_path(options):
    source = tiny_of("smollm3")
    model = sl.load(source, backend="fast", **options)
    torch.testing.assert_close(model.score(PROMPT), reference_logits(source, PROMPT))


def test_gemma_is_never_given_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))  # a T4

    def dtype_of(model_type, device):
        needs_range = families.overflows_in_float16(tiny_of(model_type).config)
        return hardware.choose_dtype(torch.device(device), torch.bfloat16, False, needs_range)

    for device in "cuda", "mps":
        assert dtype_of("gemma3", device) == dtype_of("gemma3_text", device) == torch.bfloat16
        assert dtype_of("llama", device) == torch.float16


MAMBA = {"intermediate_size": 48, "num_key_value_heads": 2, "num_hidden_layers": 4}
UNLISTED = {
    "jamba": MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": MAMBA | {"attn_layer_indices": [1, 3], "mamba_n_heads": 8, "mamba_d_state": 8},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_trial_gives_one_answer_in_every_dtype(dtype):
    with pytest.raises(ValueError, match="logits change when tokens are scored in blocks"):
        sl.load(tiny("jamba", **UNLISTED["jamba"]).to(dtype))
    assert sl.load(tiny("bamba", **UNLISTED["bamba"]).to(dtype)).is_hybrid


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_next", "gemma4_text", "gpt2"])
def test_the_trial_computes_as_a_float32_copy_would(model_type):
    source = tiny_of(model_type).bfloat16()
    with torch.inference_mode(), InFloat32():
        logits = source(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(logits, reference_logits(source.float(), PROMPT), atol=1e-4, rtol=0)


def test_a_family_that_needs_its_positions_is_given_them():
    source = tiny("bamba", **UNLISTED["bamba"])
    expected = reference(source, PROMPT, 24)
    run = sl.generate(sl.load(source), PROMPT, drafter=MostlyRight(expected), max_new_tokens=24)
    assert run.tokens == expected


def test_a_mixture_says_how_little_of_it_is_quantised(tmp_path):
    source = tiny_of("mixtral")
    source.save_pretrained(tmp_path)
    sizes = {name: weight.numel() for name, weight in source.named_parameters() if weight.ndim > 1}
    linear = sum(size for name, size in sizes.items() if "attn" in name or "lm_head" in name)
    share = 100 * linear // (sum(sizes.values()) - sizes["model.embed_tokens.weight"])
    assert share < 25
    assert f"int4 in {share}% of its matrices" in repr(sl.load(tmp_path, quantize="int4"))
