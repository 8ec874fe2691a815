"""Tiny models, saved in many ways. The oracle is transformers' `from_pretrained` and `generate`.

A folder is a layout of weights, a generation setting and a chat template, each in one of the places
where it can be. `load` must give the oracle's prompt ids and greedy ids, or a refusal that is due.
"""

import json
import random
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import specdec_lab as sl
from specdec_lab.models import sources
from tests.stand_in import stand_in
from tests.tiny import PROMPT, noisy_copy, reference, tiny, word_tokenizer

CHAT = [{"role": "user", "content": "w3 w14 w15 w9"}]
NEW_TOKENS = 16


def edit_json(path, **changes):
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(content | changes), encoding="utf-8")


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(change(tensors), path, {"format": "pt"})


def resave(folder, change):
    edit_tensors(folder / "model.safetensors", change)


def save_adapter(source, folder, **options):
    settings = LoraConfig(init_lora_weights=False, lora_alpha=32, **options)
    get_peft_model(noisy_copy(source, noise=0), settings).save_pretrained(folder)


# Layouts. Each is given a model that is already saved in `folder` in the usual way.


def usual(source, folder):
    pass


def sharded(source, folder):
    (folder / "model.safetensors").unlink()
    source.save_pretrained(folder, max_shard_size="20KB")


def one_file_beside_older_shards(source, folder):
    noisy_copy(source, 0.3).save_pretrained(folder / "old", max_shard_size="20KB")
    for path in (folder / "old").glob("model*"):
        shutil.move(path, folder)


def a_file_that_the_config_names(source, folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    noisy_copy(source, 0.3).save_pretrained(folder)
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def tied_under_the_heads_name(source, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    resave(folder, lambda tensors: {k: v for k, v in tensors.items() if "embed_tokens" not in k})


def tied_under_the_embeddings_name(source, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    resave(folder, lambda tensors: {k: v for k, v in tensors.items() if "lm_head" not in k})


def tied_in_the_config_alone(source, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)


def without_the_prefix(source, folder):
    resave(folder, lambda tensors: {k.removeprefix("model."): v for k, v in tensors.items()})


def in_mixed_dtypes(source, folder):
    resave(folder, lambda tensors: {k: v.half() if "mlp" in k else v for k, v in tensors.items()})


def with_a_value_head_and_old_buffers(source, folder):
    extra = ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    resave(folder, lambda tensors: tensors | {name: torch.ones(4) for name in extra})


def with_fewer_layers_in_the_config(source, folder):
    config = json.loads((folder / "config.json").read_bytes())
    kinds = {"layer_types": config["layer_types"][:1]} if "layer_types" in config else {}
    edit_json(folder / "config.json", num_hidden_layers=1, **kinds)


def with_an_adapter(source, folder):
    save_adapter(source, folder)


def an_adapter_alone(source, folder):
    base = folder.with_name("base")
    source.save_pretrained(base)
    for name in "config.json", "model.safetensors":
        (folder / name).unlink()
    save_adapter(source, folder, target_modules=["up_proj"], modules_to_save=["lm_head"])
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))


LAYOUTS = [
    *(usual, sharded, one_file_beside_older_shards, a_file_that_the_config_names),
    *(tied_under_the_heads_name, tied_under_the_embeddings_name, tied_in_the_config_alone),
    *(without_the_prefix, in_mixed_dtypes, with_a_value_head_and_old_buffers),
    *(with_fewer_layers_in_the_config, with_an_adapter, an_adapter_alone),
]
ADAPTED = (with_an_adapter, an_adapter_alone)

# Each makes a generation config that changes `answer`, which is the model's without one.
SETTINGS = {
    "end token": lambda answer: {"eos_token_id": [answer[5], 63]},
    "suppressed": lambda answer: {"suppress_tokens": answer[1:3]},
    "penalty": lambda answer: {"repetition_penalty": 5.0},
    "first token": lambda answer: {"begin_suppress_tokens": answer[:1]},
    "bad words": lambda answer: {"bad_words_ids": [answer[2:4]]},
    "no repeats": lambda answer: {"no_repeat_ngram_size": 1},
    "biased": lambda answer: {"sequence_bias": [[[7], 6.0]], "repetition_penalty": 1.5},
    "least length": lambda answer: {"eos_token_id": answer[1], "min_new_tokens": 6},
    "forced end": lambda answer: {"forced_eos_token_id": (answer[-1] + 1) % 64},
    "prompt penalty": lambda answer: {"encoder_repetition_penalty": 9.0},
}


def put_settings(settings, place, folder):
    if place == "config.json":
        (folder / "generation_config.json").unlink()
    elif place == "both":  # and the older one must lose
        edit_json(folder / "config.json", suppress_tokens=list(range(0, 64, 2)))
    edit_json(
        folder / ("config.json" if place == "config.json" else "generation_config.json"), **settings
    )


def template(marker):
    return "{{ messages[0].content }} {{ '" + marker + "' if add_generation_prompt }}"


def put_template(place, folder):
    if place in ("config", "both"):
        edit_json(folder / "tokenizer_config.json", chat_template=template("w1"))
    if place == "list":
        named = [{"name": name, "template": template(marker)} for name, marker in NAMED.items()]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    if place in ("file", "both", "folder"):
        (folder / "chat_template.jinja").write_text(template("w2"), encoding="utf-8")
    if place == "folder":
        (folder / "additional_chat_templates").mkdir()
        path = folder / "additional_chat_templates" / "tool_use.jinja"
        path.write_text(template("w4"), encoding="utf-8")


NAMED = {"tool_use": "w5", "default": "w6"}


def save(folder, kind="llama", seed=0):
    source = tiny(kind, seed, tie_word_embeddings=False, **NO_WINDOW.get(kind, {}))
    source.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return source


NO_WINDOW = {"mistral": {"sliding_window": None}}


def oracle(folder):
    module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    return ids, reference(module, ids, NEW_TOKENS)


def ours(target, prompt=CHAT, method="tree"):
    draft = sl.load(noisy_copy(tiny(tie_word_embeddings=False)), device=target.device)
    drafter = sl.make_drafter(method, target, drafts=[draft])
    run = sl.generate(target, prompt, drafter=drafter, max_new_tokens=NEW_TOKENS)
    return target.encode(prompt), run.tokens


@pytest.mark.parametrize("seed", range(3 * len(LAYOUTS)))
def test_a_folder_gives_transformers_ids(seed, tmp_path):
    rng = random.Random(seed)
    layout = LAYOUTS[seed % len(LAYOUTS)]
    folder = tmp_path / "model"
    source = save(folder, rng.choice(["llama", "mistral", "qwen3"]), seed)
    layout(source, folder)
    put_template(rng.choice(["config", "list", "file", "both", "folder"]), folder)
    _, answer = oracle(folder)
    settings = list(SETTINGS.values())[seed % len(SETTINGS)](answer)
    holder = tmp_path / "base" if layout is an_adapter_alone else folder
    put_settings(settings, rng.choice(["config.json", "generation_config.json", "both"]), holder)

    expected = oracle(folder)
    for backend in "auto", "transformers":
        target = sl.load(folder, backend=backend)
        assert ours(target) == expected
        assert (target.backend == "fast") == (backend == "auto" and layout not in ADAPTED)


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_changes_the_text_and_is_followed_on_any_device(name):
    source = tiny(tie_word_embeddings=False)
    answer = reference(source, PROMPT, NEW_TOKENS)
    source.generation_config.update(**SETTINGS[name](answer))
    expected = PROMPT, reference(source, PROMPT, NEW_TOKENS)
    assert expected[1] != answer
    for method in "draft", "hierarchical":
        assert ours(sl.load(source), PROMPT, method) == expected
    with stand_in():
        for method in "draft", "tree":
            assert ours(sl.load(source, device="cuda"), PROMPT, method) == expected


def test_the_caller_can_turn_a_models_settings_off(tmp_path):
    source = save(tmp_path)
    answer = reference(source, PROMPT, 8)
    stop = f"w{answer[2]} "
    edit_json(tmp_path / "generation_config.json", repetition_penalty=5.0, stop_strings=[stop])
    target = sl.load(tmp_path)
    assert (
        sl.generate(target, PROMPT, max_new_tokens=8, repetition_penalty=None).finish_reason
        == "stop"
    )
    run = sl.generate(target, PROMPT, max_new_tokens=8, repetition_penalty=None, stop=())
    assert run.tokens == answer


@pytest.mark.parametrize(
    ("name", "value", "off"),
    [("num_beams", 4, 1), ("guidance_scale", 2.0, 1), ("token_healing", True, False)],
)
def test_a_setting_that_cannot_be_followed_is_refused_with_its_remedy(name, value, off, tmp_path):
    source = save(tmp_path)
    edit_json(tmp_path / "generation_config.json", **{name: value})
    with pytest.raises(ValueError, match=f"generation_config={{'{name}': {off}}}"):
        sl.load(tmp_path)
    target = sl.load(tmp_path, generation_config={name: off})
    assert ours(target, PROMPT)[1] == reference(source, PROMPT, NEW_TOKENS)


def test_a_template_that_only_the_processor_has(tmp_path):
    save(tmp_path)
    edit_json(tmp_path / "chat_template.json", chat_template=template("w1"))
    assert sl.load(tmp_path).encode("w7") == [7, 1]


def test_a_tokenizer_that_keeps_users_text_apart_from_control_tokens(tmp_path):
    from tests.tiny_tokenizers import byte_level

    tiny(vocab_size=300).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    chat_template = "{{ messages[0].content }}<|end|>"
    edit_json(
        tmp_path / "tokenizer_config.json",
        chat_template=chat_template,
        sanitize_control_tokens=True,
    )
    target = sl.load(tmp_path)
    assert target.encode("a<|end|>b").count(target.tokenizer.eos_token_id) == 1


# Folders that transformers itself misreads, or that only a pickle could complete.


def with_scales(tensors, dtype, name="weight_scale"):
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        scale = tensors[key].abs().max() / 100
        tensors[key.removesuffix("weight") + name] = scale
        tensors[key] = (tensors[key] / scale).round().to(dtype)
    return tensors


def fp8_from_modelopt(source, folder):
    resave(folder, lambda tensors: with_scales(tensors, torch.float8_e4m3fn))
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "FP8"})


def int8_in_an_unknown_format(source, folder):
    resave(folder, lambda tensors: with_scales(tensors, torch.int8, "SCB"))
    edit_json(folder / "config.json", quantization_config={"quant_method": "mine"})


def a_format_whose_library_is_missing(source, folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})


def floats_with_scales(source, folder):
    resave(folder, lambda tensors: with_scales(tensors, torch.float16))


def lora_matrices_among_the_weights(source, folder):
    name = "model.layers.0.mlp.up_proj.lora_A.weight"
    resave(folder, lambda tensors: tensors | {name: torch.ones(2, 32)})


def another_width_in_the_config(source, folder):
    edit_json(folder / "config.json", intermediate_size=64)


def an_adapter_on_incomplete_weights(source, folder):
    save_adapter(source, folder)
    resave(folder, lambda tensors: {k: v for k, v in tensors.items() if "1.mlp.up" not in k})


def an_adapter_for_a_deeper_model(source, folder):
    save_adapter(tiny(num_hidden_layers=3), folder)


def a_pickled_adapter(source, folder):
    save_adapter(source, folder)
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()


def a_tokenizer_with_no_vocabulary(source, folder):
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")


@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (fp8_from_modelopt, "quantised in a format that cannot be read here: .* F8_E4M3"),
        (int8_in_an_unknown_format, "quantised in a format that cannot be read here: .* I8"),
        (a_format_whose_library_is_missing, "(?i)transformers cannot load .*gptq"),
        (floats_with_scales, "do not match its config.json, as at .*weight_scale"),
        (lora_matrices_among_the_weights, "do not match its config.json, as at .*lora_A"),
        (another_width_in_the_config, "do not match its config.json, as at .*down_proj"),
        (an_adapter_on_incomplete_weights, "do not match its config.json, as at .*up_proj"),
        (an_adapter_for_a_deeper_model, "adapter .* does not match its base model"),
        (a_pickled_adapter, "no adapter_model.safetensors"),
        (a_tokenizer_with_no_vocabulary, "tokenizer .* has no vocabulary"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(layout, message, backend, tmp_path):
    layout(save(tmp_path), tmp_path)
    with pytest.raises(ValueError, match=message):
        sl.load(tmp_path, backend=backend)


def test_an_adapter_is_not_passed_over_when_peft_is_missing(tmp_path, monkeypatch):
    with_an_adapter(save(tmp_path), tmp_path)
    monkeypatch.setattr(sources, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="pip install peft"):
        sl.load(tmp_path)


def test_fp8_that_transformers_knows_is_dequantised(tmp_path):
    def in_blocks(tensors):
        tensors = with_scales(tensors, torch.float8_e4m3fn, "weight_scale_inv")
        return {k: v.reshape(1, 1) if "scale_inv" in k else v for k, v in tensors.items()}

    source = tiny(hidden_size=128, intermediate_size=128, num_key_value_heads=4)
    source.save_pretrained(tmp_path)
    resave(tmp_path, in_blocks)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    module = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    up_proj = [each.model.layers[0].mlp.up_proj.weight.float() for each in (module, source)]
    torch.testing.assert_close(*up_proj, atol=0.1, rtol=0)
    assert ours(sl.load(tmp_path), PROMPT)[1] == reference(module, PROMPT, NEW_TOKENS)


@pytest.mark.parametrize("layout", [one_file_beside_older_shards, with_an_adapter])
def test_the_comparison_catches_a_loader_that_reads_what_it_knows(layout, tmp_path):
    """Such a loader prefers an index to a single file, and sees no adapter."""
    folder = tmp_path / "model"
    layout(save(folder), folder)
    put_template("file", folder)
    seen = shutil.copytree(folder, tmp_path / "seen", ignore=shutil.ignore_patterns("adapter*"))
    if (seen / "model.safetensors.index.json").exists():
        (seen / "model.safetensors").unlink()
    assert ours(sl.load(seen)) != oracle(folder) == ours(sl.load(folder))
