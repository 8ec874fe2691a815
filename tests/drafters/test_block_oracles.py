"""Block drafters' logits against `speculators` and transformers, and their published formats."""

import json
import shutil
from itertools import cycle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import specdec_lab as sl
from specdec_lab.heads.block_drafters import HEAD_INPUT
from specdec_lab.heads.formats import identify
from tests.drafters.published import LAYER, RECORDED, TEXT, edit_config
from tests.tiny import PROMPT
from tests.trained import untrained

OUTPUTS = load_file(RECORDED / "blocks.safetensors")
HEADS = [name for name in OUTPUTS if " " not in name]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def target():
    return sl.load(RECORDED / "target", dtype="float32")


def drafted(target, weights, method=None):
    """At each anchor of a real run with some rejections: logits and confidences along the text."""
    method = method or identify(weights).method
    options = {"schedule": False} if method == "dspark" else {}
    drafter = sl.make_drafter(method, target, weights=weights, int8=False, **options)
    model = drafter.model
    accepted = cycle([1, 0, 3, 2, 0])
    logits, confidences = {}, {}

    class Probe(type(drafter)):
        def _chain(self, block, context):
            yield from ()
            anchor = len(context.tokens) - 1
            if len(block.logits) == self.k and anchor < len(TEXT) - 4:
                previous = torch.tensor(TEXT[anchor:][: self.k])
                logits[anchor] = model.logits_after(previous, block.logits, block.states)
                if method == "dspark":
                    confidences[anchor] = model.confidence(previous, block.states)
            right = TEXT[anchor + 1 :][:3]
            count = next(accepted)
            return sl.Draft.chain(right[:count] + [token ^ 1 for token in right[count:]])

    drafter.__class__ = Probe
    run = sl.generate(target, PROMPT, drafter=drafter, max_new_tokens=len(TEXT) - len(PROMPT))
    assert PROMPT + run.tokens == TEXT
    assert 0 < run.accepted < run.proposed and len(logits) >= 3
    return logits, confidences


def assert_as_recorded(target, weights, name):
    logits, confidences = drafted(target, weights)
    for anchor, ours in logits.items():
        torch.testing.assert_close(ours, OUTPUTS[name][anchor], **CLOSE)
    for anchor, ours in confidences.items():
        torch.testing.assert_close(ours, OUTPUTS[f"{name} confidence"][anchor], **CLOSE)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_computes_what_speculators_does(name, target):
    assert_as_recorded(target, RECORDED / name, name)


@pytest.mark.parametrize(
    ("name", "stored_as"),
    [
        ("dflash-plain", "speculators"),
        ("dflash-plain", "authors"),
        ("dspark-anchor", "speculators"),
        ("dspark-anchor", "authors"),
        ("dspark-masks", "speculators"),
    ],
)
def test_so_does_its_export(name, stored_as, target, tmp_path):
    method = name.partition("-")[0]
    out = sl.export(method, target, tmp_path / "out", weights=RECORDED / name, format=stored_as)
    assert identify(out) == (method, stored_as)
    assert_as_recorded(target, out, name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dflash-plain", {"mask_token_id": 30}),
        ("dflash-plain", {"aux_hidden_state_layer_ids": [1, 5]}),
        ("dflash-window", {"sliding_window_non_causal": True}),
        ("dflash-window", {LAYER: {"sliding_window": 6}}),
        ("dspark-masks", {"sample_from_anchor": True, "block_size": 3}),
    ],
)
def test_the_comparison_sees_one_wrong_setting(name, changes, target, tmp_path):
    folder = shutil.copytree(RECORDED / name, tmp_path / "head")
    edit_config(folder, changes)
    with pytest.raises(AssertionError, match="not close"):
        assert_as_recorded(target, folder, name)


def in_authors_format(name, folder, head_keys):
    """With a config written here, from the authors' descriptions, and not by our exporter."""
    shutil.copy(RECORDED / name / "model.safetensors", folder)
    layer = json.loads((RECORDED / name / "config.json").read_text())[LAYER]
    (folder / "config.json").write_text(json.dumps(layer | head_keys))
    return folder


def test_z_labs_format(target, tmp_path):
    nested = {"mask_token_id": 31, "target_layer_ids": [1, 5]}
    keys = {"block_size": 4, "num_target_layers": 8, "dflash_config": nested}
    assert_as_recorded(target, in_authors_format("dflash-plain", tmp_path, keys), "dflash-plain")


@pytest.mark.parametrize("nested", [False, True])
def test_deepspecs_format(nested, target, tmp_path):
    keys = {"block_size": 4, "mask_token_id": 31, "target_layer_ids": [1, 5], "markov_rank": 4}
    keys |= {"markov_head_type": "vanilla", "enable_confidence_head": True}
    keys |= {"confidence_head_with_markov": True, "num_anchors": 512}
    keys = {"dflash_config": keys} if nested else keys
    assert_as_recorded(target, in_authors_format("dspark-anchor", tmp_path, keys), "dspark-anchor")


@torch.no_grad()
def test_a_head_computes_what_transformers_does(target, tmp_path):
    torch.manual_seed(0)
    layer = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "head_dim": 8}
    layer |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    layer |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    layer |= {"layer_types": ["full_attention"] * 3}
    nested = {"block_size": 5, "mask_token_id": 7, "target_layer_ids": [0, 3, 6]}
    config = transformers.MuseGlimmerAssistantConfig(**layer, **nested)
    theirs = transformers.MuseGlimmerAssistantModel(config).eval()
    tensors = {}
    for name, weight in theirs.state_dict().items():
        weight.copy_(0.3 * torch.randn_like(weight) + ("norm" in name))
        tensors[name.replace("encoder.", "").replace("output_norm_enc", "hidden_norm")] = weight
    save_file(tensors, tmp_path / "model.safetensors")
    config = layer | {"model_type": "qwen3", "vocab_size": 32, "dflash_config": nested}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = transformers.AutoModelForCausalLM.from_pretrained(RECORDED / "target").float()
    states = model(torch.tensor([TEXT]), output_hidden_states=True).hidden_states
    joined = torch.cat([states[1], states[4], states[7]], -1)
    logits, _ = drafted(target, tmp_path)
    for anchor, ours in logits.items():
        block = model.get_input_embeddings()(torch.tensor([[TEXT[anchor], 7, 7, 7, 7]]))
        output = theirs(block, joined[:, :anchor], use_cache=False).last_hidden_state
        torch.testing.assert_close(ours, model.lm_head(output)[0, 1:], **CLOSE)


@pytest.mark.parametrize("stored_as", ["speculators", "authors"])
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_head_of_ours_is_the_same_once_exported(method, stored_as, target, tmp_path):
    network = untrained(method, target)
    network.save(tmp_path / "file")
    tensors = load_file(tmp_path / "file")
    network = type(network).load(tmp_path / "file")
    network.input_scale = torch.linspace(0.5, 2, len(tensors["input_scale"]))
    network.shortlist = torch.arange(1, 32, 2)
    network.config = type(network.config)(**vars(network.config) | {"draft_vocab_size": 16})
    out = sl.export(method, target, tmp_path / "out", weights=network, format=stored_as)
    config = json.loads((out / "config.json").read_text())
    assert config.get(LAYER, config)["hidden_act"] == "silu"  # vLLM has no default for it
    before, after = (drafted(target, each, method)[0] for each in (network, out))
    for anchor, logits in before.items():  # the export is rounded to bfloat16
        torch.testing.assert_close(after[anchor][:, 1::2], logits[:, 1::2], atol=0.05, rtol=0.02)


def test_blocks_trained_together_equal_blocks_drafted_alone(target):
    drafter = sl.make_drafter("dflash", target, weights=RECORDED / "dflash2-window", int8=False)
    model = drafter.model
    states = torch.randn(12, 32, generator=torch.Generator().manual_seed(0))
    anchors = torch.tensor([2, 9, 10])
    blocks = model.embed([5, 31, 31, 31]).expand(3, -1, -1)
    together = model.network(blocks, anchors, model.network.inject(states, torch.arange(12)))
    for anchor, expected in zip(anchors, together, strict=True):
        cache = model.new_cache()
        model.inject(cache, states[:anchor])
        alone = model.forward(model.block_request(cache, 5, k=3)).hidden[HEAD_INPUT]
        torch.testing.assert_close(alone, expected[1:], **CLOSE)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dspark-anchor", {"markov_head_type": "rnn"}, "markov_head_type = 'rnn'"),
        ("dspark-anchor", {"sample_from_anchor": "absent"}, "leaves out sample_from_anchor"),
        ("dspark-anchor", {"markov_rank": 8}, "do not match its config"),
        ("dflash-plain", {"speculators_model_type": "dspine"}, 'a head for "dspine"'),
        ("dflash-plain", {"mask_token_id": 32}, "outside the vocabulary"),
        ("dflash-plain", {"mask_token_id": None}, "mask_token_id is missing"),
        ("dflash-plain", {"block_size": 1}, "no room for a draft token"),
        ("dflash-plain", {"block_size": "8"}, "not a whole number"),
        ("dflash-plain", {"final_logit_softcapping": 30.0}, "which is not implemented"),
        ("dflash-plain", {"aux_hidden_state_layer_ids": [2, 8]}, "last layer's output"),
        ("dflash-plain", {"aux_hidden_state_layer_ids": None}, "whole numbers from 0"),
        ("dflash-window", {LAYER: {"sliding_window": None}}, "no sliding_window"),
        ("eagle3-plain", {}, 'a head for "eagle3"'),
    ],
)
def test_a_head_that_would_be_misread_is_refused(name, changes, message, target, tmp_path):
    folder = shutil.copytree(RECORDED / name, tmp_path / "head")
    edit_config(folder, changes)
    with pytest.raises(ValueError, match=message):
        sl.make_drafter("dflash", target, weights=folder)


def test_what_cannot_be_drafted_or_converted_is_named(target, tmp_path):
    with pytest.raises(ValueError, match='no Markov head.*Use "dflash"'):
        sl.make_drafter("dspark", target, weights=RECORDED / "dflash-plain")
    with pytest.raises(ValueError, match="format that it came in"):
        sl.export("dflash", target, tmp_path / "out", weights=RECORDED / "dflash2-window")
    with pytest.raises(ValueError, match="no reduced vocabulary"):
        weights = RECORDED / "dspark-masks"
        sl.export("dspark", target, tmp_path / "out", weights=weights, format="authors")
    assert not list(tmp_path.iterdir())
