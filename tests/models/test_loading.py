import json
import re
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file

import specdec_lab as sl
from specdec_lab.models import hardware, hub
from specdec_lab.models.llama import TunedLlama
from specdec_lab.models.sources import Checkpoint
from specdec_lab.tools.profiles import SMALLEST
from tests.stand_in import stand_in
from tests.tiny import PROMPT, reference, reference_logits, tiny, word_tokenizer


@pytest.fixture
def folder(tmp_path):
    tiny().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("backend", ["fast", "transformers"])
def test_a_folder_brings_its_tokenizer(folder, backend):
    run = sl.generate(sl.load(folder, backend=backend), "w3 w14", max_new_tokens=5)
    assert run.text == " ".join(f"w{token}" for token in reference(tiny(), [3, 14], 5))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_object_keeps_its_dtype_and_is_left_as_it_was(kind):
    source = tiny(kind)
    expected = reference(source, PROMPT, 12)
    source.train()  # GPT-2 then has dropout
    assert sl.load(source, dtype="bfloat16").dtype == torch.bfloat16
    model = sl.load(source)
    assert sl.generate(model, PROMPT, max_new_tokens=12).tokens == expected
    assert model.dtype == source.dtype == torch.float32
    assert source.training
    assert reference(source.eval(), PROMPT, 12) == expected
    assert sl.load(source.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "options",
    [{"backend": "turbo"}, {"quantize": "int2"}, {"dtype": "int8"}, {"device": "abacus"}],
    ids=str,
)
def test_bad_options(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sl.load(folder, **options)


def test_int8_for_an_object_outside_the_tuned_decoder_is_not_ignored_silently(caplog):
    sl.load(tiny("gpt2"), quantize="int8")
    assert "stays unquantised" in caplog.text


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.05), ("int4", 0.25)])
def test_a_checkpoint_outside_the_tuned_decoder_is_quantised(kind, quantize, tolerance, tmp_path):
    source = tiny(kind, initializer_range=0.1, intermediate_size=48)
    source.save_pretrained(tmp_path)
    model = sl.load(tmp_path, quantize=quantize)
    expected = reference_logits(source, PROMPT)
    error = (model.score(PROMPT) - expected).norm() / expected.norm()
    assert quantize in repr(model) and 1e-4 < error < tolerance


def test_casting_an_object_keeps_ropes_frequencies_in_float32():
    model = sl.load(tiny(), dtype="bfloat16", backend="transformers")
    assert model.module.model.rotary_emb.inv_freq.dtype == torch.float32


def test_the_tuned_decoder_shares_no_weights_with_the_object():
    source = tiny()
    model = sl.load(source)
    before = model.score(PROMPT)
    for weight in source.parameters():
        weight.data.zero_()
    assert torch.equal(model.score(PROMPT), before)


def test_too_little_memory(folder, monkeypatch):
    model = sl.load(folder)
    monkeypatch.setattr(hardware, "free_memory", lambda device: 1000)
    with pytest.raises(MemoryError, match="GB is free.*SPECDEC_PROFILE=small"):
        sl.load(folder)
    with pytest.raises(MemoryError, match="cache.*max_new_tokens"):
        sl.stream(model, PROMPT, max_new_tokens=50)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's list of maps")
def test_the_weights_file_is_not_mapped_once_for_each_layer(folder):
    model = sl.load(folder, dtype="float32", backend="fast")
    assert Path("/proc/self/maps").read_bytes().count(bytes(folder)) < model.layer_count


@pytest.mark.parametrize("backend", ["fast", "transformers"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [("pickled", "safetensors"), ("cut short", "damaged"), ("incomplete", "do not match")],
)
def test_bad_weights(folder, backend, damage, message):
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    if damage == "pickled":
        torch.save(weights, folder / "pytorch_model.bin")
        path.unlink()
    elif damage == "cut short":
        path.write_bytes(path.read_bytes()[:5000])
    else:
        del weights["model.layers.1.mlp.up_proj.weight"]
        save_file(weights, path, {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        sl.load(folder, backend=backend)


def test_a_models_own_code_is_not_run(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(ValueError, match="own code is never run"):
        sl.load(tmp_path)


def test_a_wrong_path_or_type(tmp_path):
    with pytest.raises(ValueError, match="not a folder"):
        sl.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="hub name, a folder or a transformers model"):
        sl.load(42)


def test_an_unknown_model_and_then_no_network(monkeypatch):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in "snapshot_download", "hf_hub_url":
            monkeypatch.setattr(hub, name, partial(getattr(hub, name), endpoint=endpoint))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(ValueError, match="Unknown model.*spelling"):
            sl.load("nobody/nothing")
        server.shutdown()
    with pytest.raises(OSError, match="cannot be reached.*course.py fetch"):
        sl.load("nobody/nothing")


@pytest.mark.real
def test_a_cached_model_needs_no_network(monkeypatch):
    folder = hub.locate(SMALLEST)

    def offline(*arguments, local_files_only, **options):
        assert local_files_only
        return snapshot_download(*arguments, local_files_only=True, **options)

    monkeypatch.setattr(hub, "snapshot_download", offline)
    assert hub.locate(SMALLEST) == folder


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
)
def test_a_file_that_is_cut_short_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ValueError, match=f"(?s){re.escape(str(folder))}.*{name}.*again"):
        sl.load(folder)


def test_options_reach_the_chat_template(folder):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} {{ 'w1' if thinking is false else 'w2' }}"
    assert sl.load(folder, tokenizer=tokenizer).encode("w7") == [7, 2]
    model = sl.load(folder, tokenizer=tokenizer, chat_template_kwargs={"thinking": False})
    assert model.encode("w7") == model.encode([{"role": "user", "content": "w7"}]) == [7, 1]
    with pytest.raises(ValueError, match="cannot set tokenize"):
        sl.load(folder, chat_template_kwargs={"tokenize": True})


def test_only_a_hub_model_has_revisions(folder):
    for source in folder, tiny():
        with pytest.raises(ValueError, match="no revisions"):
            sl.load(source, revision="main")


@pytest.mark.real
def test_a_revision_is_the_one_that_is_loaded():
    commit = hub.locate(SMALLEST).name
    assert Checkpoint(SMALLEST, revision=commit).folder.name == commit


@pytest.mark.parametrize("name", ["exact", "compiled"])
def test_a_flag_must_be_true_or_false(folder, name):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        sl.load(folder, **{name: "False"})
    target = sl.load(folder)
    with pytest.raises(TypeError, match="chat must be True or False"):
        sl.generate(target, "w3", chat="False", max_new_tokens=1)
    with pytest.raises(TypeError, match="int8 must be True or False"):
        sl.make_drafter("eagle3", target, int8="False")


def test_exact_is_honoured_or_refused(folder, monkeypatch):
    assert sl.load(folder, exact=True, dtype="bfloat16").exact
    for options in {"compiled": True}, {"backend": "transformers"}:
        with pytest.raises(ValueError, match="(?i)exact.*Leave"):
            sl.load(folder, exact=True, **options)
    with pytest.raises(ValueError, match="gpt2 is not one of .* Leave out exact=True"):
        sl.load(tiny("gpt2"), exact=True)
    monkeypatch.setattr(TunedLlama, "_is_batch_invariant", lambda model: False)
    with stand_in():
        assert not sl.load(folder, device="cuda").exact
        with pytest.raises(ValueError, match="float16 on cuda is bit-equal.*Leave out exact"):
            sl.load(folder, device="cuda", exact=True)
