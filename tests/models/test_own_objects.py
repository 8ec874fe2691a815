"""A reader's own transformers object. The oracle is its own `generate`."""

import copy
from functools import wraps

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP

import specdec_lab as sl
from specdec_lab.tools.profiles import SMALLEST
from tests.tiny import PROMPT, noisy_copy, reference, reference_logits, tiny

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def speculate(source, **options):
    drafter = sl.TreeDrafter(sl.load(noisy_copy(tiny())))
    target = sl.load(source, **options)
    return sl.generate(target, PROMPT, drafter=drafter, max_new_tokens=20).tokens


def one_forward_method(source, monkeypatch):
    forward = source.model.layers[0].mlp.forward
    source.model.layers[0].mlp.forward = lambda states: forward(states) / 2


def a_class(source, monkeypatch):
    forward = LlamaMLP.forward
    disguised = wraps(forward)(lambda mlp, states: forward(mlp, states) * 0.9)
    monkeypatch.setattr(LlamaMLP, "forward", disguised)


def a_class_for_one_width(source, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda mlp, x: forward(mlp, x) * (0.5 if x.shape[-1] == 32 else 1)
    )


def a_function_for_another_of_transformers(source, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", modeling_glm.rotate_half)


def a_function_of_torch(source, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.gelu)


def the_attention_function(source, monkeypatch):
    attend = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def sharper(module, query, *arguments, **options):
        return attend(module, query * 1.5, *arguments, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", sharper)


def a_hook(source, monkeypatch):
    source.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 0.9)


def a_global_hook(source, monkeypatch):
    mlp = source.model.layers[1].mlp
    hooks = torch.nn.modules.module._global_forward_hooks
    monkeypatch.setitem(hooks, -1, lambda part, _, output: output / 2 if part is mlp else None)


def an_attribute(source, monkeypatch):
    source.model.layers[0].self_attn.scaling *= 1.2


def a_norms_epsilon(source, monkeypatch):
    source.model.layers[0].input_layernorm.variance_epsilon = 0.05


def a_buffer(source, monkeypatch):
    source.model.rotary_emb.inv_freq /= 2


def an_activation(source, monkeypatch):
    source.model.layers[1].mlp.act_fn = torch.nn.GELU()


def a_bias(source, monkeypatch):
    source.lm_head.bias = torch.nn.Parameter(torch.arange(64.0, dtype=source.dtype) / 16)


EDITS = [
    *(one_forward_method, a_class, a_class_for_one_width, a_function_for_another_of_transformers),
    *(a_function_of_torch, the_attention_function, a_hook, a_global_hook, an_attribute),
    *(a_norms_epsilon, a_buffer, an_activation, a_bias),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_honoured(edit, dtype, monkeypatch):
    source = tiny().to(dtype)
    unedited = reference_logits(source, PROMPT)
    edit(source, monkeypatch)
    expected = reference_logits(source, PROMPT)
    assert not torch.equal(expected, unedited)
    assert torch.equal(sl.load(source).score(PROMPT), expected)
    if dtype == torch.float32:
        assert speculate(source) == reference(source, PROMPT, 20)
    with pytest.raises(ValueError, match="tuned decoder cannot run"):
        sl.load(source, backend="fast")


def test_a_patch_that_acts_only_through_the_cache_is_honoured(monkeypatch):
    source = tiny()
    unedited = reference(source, PROMPT, 20)
    update = DynamicCache.update

    def coarse(cache, keys, values, *arguments, **options):
        return update(cache, keys, values.round(), *arguments, **options)

    monkeypatch.setattr(DynamicCache, "update", coarse)
    assert reference(source, PROMPT, 20) != unedited
    with pytest.raises(ValueError, match="cannot be decoded exactly"):
        sl.load(source)


def test_a_patched_class_applies_to_a_folder_too(tmp_path, monkeypatch):
    source = tiny()
    source.save_pretrained(tmp_path)
    a_class(source, monkeypatch)
    assert speculate(tmp_path) == reference(source, PROMPT, 20)


def test_a_config_that_was_changed_afterwards_does_not_change_the_model():
    source = tiny()
    source.config.rope_parameters["rope_theta"] = 10.0
    source.config.rms_norm_eps = 0.1
    assert speculate(source) == reference(tiny(), PROMPT, 20)


def test_frequencies_within_rounding_of_the_configs_are_the_objects_own():
    source = tiny()
    source.model.rotary_emb.inv_freq *= 1.005
    text = list(range(64)) * 2
    model = sl.load(source, backend="fast")
    torch.testing.assert_close(model.score(text), reference_logits(source, text), atol=5e-4, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_edit_that_depends_on_the_pass_is_refused_in_every_dtype(dtype):
    def steer_the_last_token(_, __, output):
        output[:, -1] *= 1.05

    source = tiny().to(dtype)
    source.model.layers[0].mlp.register_forward_hook(steer_the_last_token)
    with pytest.raises(ValueError, match="logits change when tokens are scored in blocks"):
        sl.load(source)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_an_object_that_was_only_used_gets_the_tuned_decoder(kind, dtype, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    source = AutoModelForCausalLM.from_pretrained(tmp_path).to(dtype)
    source(torch.tensor([PROMPT]), output_hidden_states=True)
    reference(source, PROMPT, 2)
    source.config.pad_token_id = 0
    source.resize_token_embeddings(72, mean_resizing=False)
    source.gradient_checkpointing_enable()
    source.set_attn_implementation("eager")
    random_state = torch.get_rng_state()
    for each in source, copy.deepcopy(source).train():
        assert sl.load(each).backend == "fast"
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.real
def test_a_real_model_in_bfloat16(monkeypatch):
    source = AutoModelForCausalLM.from_pretrained(SMALLEST, dtype=torch.bfloat16)
    assert sl.load(source).backend == "fast"
    a_buffer(source, monkeypatch)
    assert torch.equal(sl.load(source).score(PROMPT), reference_logits(source, PROMPT))


@pytest.mark.slow
def test_a_lora_model():
    from peft import LoraConfig, PromptTuningConfig, get_peft_model

    settings = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32)
    source = get_peft_model(tiny(), settings).eval()
    ids = torch.tensor([PROMPT])
    expected = source.generate(input_ids=ids, max_new_tokens=20)[0, len(PROMPT) :].tolist()
    assert speculate(source) == expected != reference(tiny(), PROMPT, 20)

    activated = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[9, 26])
    with pytest.raises(ValueError, match="aLoRA"):
        sl.load(get_peft_model(tiny(), activated))

    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match="adds tokens of its own"):
        sl.load(get_peft_model(tiny(), tuning))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("root_is_training", [False, True])
def test_each_module_keeps_its_own_mode(kind, root_is_training):
    source = tiny(kind)
    expected = reference(source, PROMPT, 20)
    source.train(root_is_training)
    part = source.transformer.drop if kind == "gpt2" else source.model.norm
    part.train(not root_is_training)
    modes = [module.training for module in source.modules()]
    assert speculate(source) == expected
    assert [module.training for module in source.modules()] == modes


@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_suppressed_tokens_are_never_emitted(backend):
    source = tiny()
    suppressed = reference(source, PROMPT, 3)
    source.generation_config.suppress_tokens = suppressed
    assert speculate(source, backend=backend) == reference(source, PROMPT, 20)
    target = sl.load(source, backend=backend)
    drafter = sl.ModelDrafter(sl.load(tiny()))
    run = sl.generate(target, PROMPT, drafter=drafter, max_new_tokens=99, temperature=3, seed=0)
    assert set(suppressed).isdisjoint(run.tokens)


def test_a_patched_constructor_that_changes_only_a_later_layer(monkeypatch):
    construct = modeling_llama.LlamaAttention.__init__

    def sharper_in_layer_2(self, config, layer_idx):
        construct(self, config, layer_idx)
        self.scaling *= 4 if layer_idx == 2 else 1

    monkeypatch.setattr(modeling_llama.LlamaAttention, "__init__", sharper_in_layer_2)
    source = tiny(num_hidden_layers=3)
    assert torch.equal(sl.load(source).score(PROMPT), reference_logits(source, PROMPT))


def test_attention_of_ones_own_with_a_name_like_a_stock_one(monkeypatch):
    attend = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def sharper(module, query, *arguments, **options):
        return attend(module, query * 1.5, *arguments, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flex_steer", sharper)
    source = tiny()
    source.config._attn_implementation = "flex_steer"
    with pytest.raises(ValueError, match="tuned decoder cannot run"):
        sl.load(source, backend="fast")


def test_a_patched_mask_is_not_replaced_by_a_trees(monkeypatch):
    def windowed(config, **options):
        config = copy.copy(config)
        config.sliding_window = 8
        return create_sliding_window_causal_mask(config=config, **options)

    source = tiny()
    unedited = reference(source, PROMPT, 20)
    monkeypatch.setattr(modeling_llama, "create_causal_mask", windowed)
    assert speculate(source) == reference(source, PROMPT, 20) != unedited


def test_a_subclass_that_hands_its_arguments_on():
    class Subclass(modeling_llama.LlamaForCausalLM):
        def forward(self, input_ids=None, **options):
            return super().forward(input_ids, **options)

    source = tiny()
    expected = reference(source, PROMPT, 20)
    source.__class__ = Subclass
    assert speculate(source) == expected
