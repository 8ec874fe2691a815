"""The tuned decoder against transformers, and its batch invariance."""

import os
import subprocess
import sys

import pytest
import torch

import specdec_lab as sl
from specdec_lab.models import hardware
from specdec_lab.models.base import Request
from specdec_lab.models.kernels import linear, native
from specdec_lab.tools.profiles import SMALLEST
from tests.models.scoring import needs_panels, relative_error, score_in_chunks
from tests.tiny import PROMPT, reference, reference_logits, tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
    ids=str,
)
def test_logits_match_transformers(kind, changes, tmp_path):
    source = tiny(kind, **changes)
    source.save_pretrained(tmp_path, max_shard_size="20KB")
    for model in sl.load(source), sl.load(tmp_path, exact=False):
        assert model.backend == "fast"
        assert relative_error(model, source) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gpt2", {}, "gpt2 is not one of"),
        ("llama", {"hidden_act": "gelu"}, "activation is gelu"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "RoPE is yarn"),
        ("mistral", {"sliding_window": 4}, "sliding-window"),
    ],
    ids=str,
)
def test_other_configurations_go_to_transformers(kind, changes, reason):
    source = tiny(kind, **changes)
    assert sl.load(source).backend == "transformers"
    with pytest.raises(ValueError, match=reason):
        sl.load(source, backend="fast")


@pytest.mark.parametrize("edit", ["hook", "activation", "fewer layers"])
def test_an_edited_model_goes_to_transformers(edit):
    source = tiny()
    if edit == "hook":
        source.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    elif edit == "activation":
        source.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    else:
        source.model.layers = source.model.layers[:1]
    run = sl.generate(sl.load(source), PROMPT, max_new_tokens=9)
    assert run.tokens == reference(source, PROMPT, 9)


def test_skipping_a_sublayer_is_the_same_as_zeroing_its_output():
    source = tiny()
    zeroed = tiny()
    zeroed.model.layers[0].mlp.down_proj.weight.data.zero_()
    zeroed.model.layers[1].self_attn.o_proj.weight.data.zero_()
    model = sl.load(source)
    skip = frozenset({(0, "mlp"), (1, "attention")})
    logits = model.forward(Request(model, model.new_cache(), PROMPT, skip=skip)).logits
    torch.testing.assert_close(logits, reference_logits(zeroed, PROMPT), atol=1e-4, rtol=1e-4)


@needs_panels
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_logits_are_bit_equal_in_passes_of_any_size_with_any_threads(quantize, threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    source = tiny(hidden_size=64, intermediate_size=4104, initializer_range=0.1)
    model = sl.load(source, dtype="bfloat16", quantize=quantize)
    assert model.exact and model.native_layers and model.quantization == quantize
    one_by_one = score_in_chunks(model, 1)
    assert all(
        torch.equal(score_in_chunks(model, size), one_by_one) for size in (2, 5, 7, 19, 33, 48)
    )


@needs_panels
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_tree_nodes_are_bit_equal_too(quantize):
    model = sl.load(tiny(), dtype="bfloat16", quantize=quantize)
    cache = model.new_cache()
    root = len(PROMPT)
    model.score(PROMPT, cache)
    tree = Request(model, cache, [10, 20, 30, 40], parents=[root - 1, root, root, root + 2])
    assert torch.equal(
        model.forward(tree).logits[[0, 2, 3]], score_in_chunks(model, 1, [10, 30, 40])
    )


@pytest.mark.real
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_batch_invariance_holds_on_a_real_model(dtype):
    model = sl.load(SMALLEST, dtype=dtype, exact=True)
    text = model.encode("A long enough sentence, so that attention has something to do.")[:40]
    one_by_one = score_in_chunks(model, 1, text)
    assert all(torch.equal(score_in_chunks(model, size, text), one_by_one) for size in (3, 9, 40))


def test_exact_is_false_when_a_kernel_depends_on_the_row_count(monkeypatch):
    class BatchDependent(linear.Linear):
        def _multiply(self, x):
            return super()._multiply(x) + 1e-5 * (len(x) == 5)

    monkeypatch.setattr("specdec_lab.models.llama.usable_kernels", lambda *_: kernels)
    kernels = [BatchDependent]
    model = sl.load(tiny())
    assert not model.exact
    assert "not bit-equal" in repr(model)
    if native.available():  # a batch-invariant kernel further down the list is taken instead
        kernels.append(linear.PanelLinear)
        model = sl.load(tiny(), dtype="bfloat16")
        assert (model.exact, model.kernel) == (True, linear.PanelLinear)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("missing", [(), ("C",), ("C", "operators")], ids=str)
def test_every_fallback_is_right(dtype, quantize, missing, monkeypatch):
    if "C" in missing:
        monkeypatch.setattr(native, "library", lambda: None)
    if "operators" in missing:
        monkeypatch.setattr(torch.ops, "mkldnn", object())
        monkeypatch.delattr(torch, "_weight_int8pack_mm")
    source = tiny(initializer_range=0.1, vocab_size=70)  # 70 is not a whole number of panels
    model = sl.load(source, dtype=dtype, quantize=quantize)
    assert relative_error(model, source) < (1e-4 if dtype == "float32" and not quantize else 0.05)
    assert (model.kernel is linear.Linear) or "operators" not in missing
    assert (model.quantization == "int8") == (bool(quantize) and "operators" not in missing)


@pytest.mark.parametrize("claimed", [True, False])
def test_a_false_claim_of_native_bf16_does_no_harm(claimed, monkeypatch):
    for module in hardware, linear:
        monkeypatch.setattr(module, "has_native_bf16", lambda: claimed)
    source = tiny(initializer_range=0.1)
    assert relative_error(sl.load(source, dtype="bfloat16"), source) < 0.05


@pytest.mark.slow
def test_onednn_capped_at_avx2():
    script = """
import specdec_lab as sl
from specdec_lab.models import hardware
from specdec_lab.models.kernels import linear
from tests.models.scoring import relative_error
from tests.tiny import tiny
source = tiny(initializer_range=0.1)
model = sl.load(source, dtype="bfloat16")
assert not hardware.has_native_bf16() and model.kernel is not linear.OneDnnLinear
assert relative_error(model, source) < 0.05 and relative_error(sl.load(source), source) < 1e-4
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.real
def test_float16_gives_no_nan_on_a_real_model():
    half = sl.load(SMALLEST, dtype="float16")
    full = sl.load(SMALLEST, dtype="float32")
    ids = full.encode("Name a fruit.")
    logits = half.score(ids)
    assert logits.isfinite().all()
    assert (logits.softmax(-1) - full.score(ids).softmax(-1)).abs().max() < 0.05
