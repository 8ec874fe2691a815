"""Files that a release wrote still open, whole. All are for the tiny model in `files/target`.

Release 4997df7 wrote `gpu.json` and the eagle3 and dflash heads, and 642d9ca the rest.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import specdec_lab as sl
from scripts.record import dump_recordings
from specdec_lab.__main__ import main
from specdec_lab.course.handout import lessons
from specdec_lab.course.practice import practice_server
from specdec_lab.course.recording import load_recordings
from specdec_lab.heads.adapter import Adapter
from specdec_lab.tools.bench.results import Results
from tests.released.stored import FILES, keys
from tests.tiny import noisy_copy, zero_the_second_half

OPTIONS = {
    "self": {"adapter": "adapter.safetensors", "confidence": 0},
    "medusa": {"weights": "medusa.safetensors", "min_probability": 0},
    "eagle": {"weights": "eagle.safetensors", "min_probability": 0},
    "eagle3": {"weights": "eagle3.safetensors", "min_probability": 0},
    "dflash": {"weights": "dflash.safetensors", "min_probability": 0},
}
EXPORTED = {"weights": "exported-eagle3", "min_probability": 0}


@pytest.fixture(autouse=True)
def in_a_copy_of_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))


def read_json(name):
    return json.loads(Path(name).read_text(encoding="utf-8"))


def holds(new, old):
    """Is all of the JSON value `old` in `new`? There may be more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == pytest.approx(old)


@pytest.mark.parametrize("name", [*OPTIONS, "exported"])
def test_released_weights_draft_what_they_drafted_then(name):
    target = sl.load("target")
    method, options = (name, OPTIONS[name]) if name in OPTIONS else ("eagle3", EXPORTED)
    drafter = sl.make_drafter(method, target, **options)
    run = sl.generate(target, "Hello", drafter=drafter, max_new_tokens=8, eos_token_id=None)
    now = {verdict.token: verdict.q for verdict in run.steps[1].verdicts}
    token, q = read_json("first_drafts.json")[name][0]
    assert now[token] == pytest.approx(q, rel=0.1)  # int8 kernels differ between processors


@pytest.mark.parametrize("method", OPTIONS)
def test_released_weights_are_refused_on_another_target(method):
    from transformers import AutoModelForCausalLM

    other = sl.load(noisy_copy(AutoModelForCausalLM.from_pretrained("target"), noise=0.3))
    with pytest.raises(ValueError, match="was trained for target"):
        sl.make_drafter(method, other, **OPTIONS[method])


def test_a_released_adapter_can_be_saved_again():
    Adapter.load("adapter.safetensors").save(Path("again.safetensors"))
    again = Adapter.load("again.safetensors")
    assert again.fits(sl.load("target"))
    assert again.exit_layer == 1
    torch.testing.assert_close(load_file("again.safetensors"), load_file("adapter.safetensors"))


def test_training_resumes_from_a_released_checkpoint_and_ends_where_the_release_did(capsys):
    options = ["--target", "target", "--prompts", "3", "--epochs", "2"]
    assert main(["train", "medusa", *options, "--out", "resumed.safetensors"]) == 0
    assert "resuming at step 2 of 4" in capsys.readouterr().out
    resumed, unbroken = load_file("resumed.safetensors"), load_file("medusa.safetensors")
    torch.testing.assert_close(resumed, unbroken, atol=2e-3, rtol=0.02)


@pytest.mark.parametrize("pattern", ["checkpoint-*", "00001.*"])
def test_a_damaged_released_file_is_not_resumed_from(pattern, capsys):
    zero_the_second_half(*Path().glob(f"states-*/{pattern}"))
    options = ["--target", "target", "--prompts", "3", "--epochs", "2"]
    assert main(["train", "medusa", *options, "--out", "resumed.safetensors"]) == 1
    assert "is damaged" in capsys.readouterr().err


def test_released_texts_are_not_used_for_a_fine_tuned_target(capsys):
    from transformers import AutoModelForCausalLM

    source = noisy_copy(AutoModelForCausalLM.from_pretrained("target"), noise=0)
    source.model.layers[0].self_attn.v_proj.weight.data *= 1.1
    source.save_pretrained("target")
    options = ["--target", "target", "--prompts", "3", "--epochs", "2"]
    assert main(["train", "medusa", *options, "--out", "resumed.safetensors"]) == 0
    assert "resuming" not in capsys.readouterr().out and len(list(Path().glob("states-*"))) == 2


def test_released_benchmark_results_open_and_are_saved_whole():
    results = Results.load(Path("bench.json"))
    assert results.finished
    results.save(Path("again.json"))
    released = read_json("bench.json")
    del released["overall"], released["tasks"]  # they are worked out from the rows
    assert holds(read_json("again.json"), released)


def test_server_results_keep_every_released_key():
    """Nothing of ours reads them, but users' scripts do."""
    options = ["--completions", "--prompts", "prompts.txt", "--max-new-tokens", "8"]
    with practice_server(sl.load("target")) as address:
        assert main(["bench", "--server", f"plain={address}", *options, "--out", "new.json"]) == 0
    new, released = read_json("new.json"), read_json("server.json")
    assert (new["format"], new["version"]) == (released["format"], released["version"])
    assert keys(new) >= keys(released)


def test_released_recordings_open_whole():
    recordings = load_recordings("recordings.json")
    assert holds(json.loads(dump_recordings(recordings)), read_json("recordings.json"))
    assert len(recordings[0].replay(3).tokens) == len(recordings[0].positions)


@pytest.mark.parametrize("edited", [False, True])
def test_init_knows_from_a_released_ledger_whether_a_lesson_was_edited(edited):
    lesson = Path("handout/00_start_here.ipynb")
    if edited:
        lesson.write_bytes(lesson.read_bytes() + b"\n")
    before = lesson.read_bytes()
    assert main(["init", "handout"]) == 0
    assert lesson.read_bytes() == lessons()[0].read_bytes()
    kept = [path.read_bytes() for path in Path("handout").glob("*-old-*")]
    assert kept == ([before] if edited else [])
