"""Shell commands go through a real shell, and Python ones are run."""

import json
import subprocess

import pytest

import specdec_lab as sl
from tests.shell import require_bash
from tests.tools.tune.tuning import exported


def commands(script, tmp_path):
    """The arguments that each program would get."""
    require_bash()
    stubs = [
        f"{program}() {{ printf '%s\\0' \"$@\"; echo; }}"
        for program in ("vllm", "sglang", "llama-server", "python")
    ]
    script = "\n".join([*stubs, "HEAD_ADDRESS=head NODE_RANK=1", script])
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert not list(tmp_path.iterdir())
    return [line.split("\0")[:-1] for line in done.stdout.splitlines()]


def after(flag, words):
    return words[words.index(flag) + 1]


def test_vllm_on_two_nodes(folders, tmp_path):
    head, worker = commands(exported("vllm", folders.good, folders.good, 0.7, 4, 2), tmp_path)
    assert head[:2] == ["serve", folders.good] and after("--tensor-parallel-size", head) == "8"
    assert json.loads(after("--speculative-config", head)) == {
        "method": "draft_model",
        "model": folders.good,
        "num_speculative_tokens": 3,
        "draft_sample_method": "probabilistic",
    }
    assert head[-6:] == ["--nnodes", "2", "--master-addr", "head", "--node-rank", "0"]
    assert worker == [*head[:-1], "1", "--headless"]
    (lookup,) = commands(exported("vllm", "a/b", None), tmp_path)
    assert json.loads(after("--speculative-config", lookup))["prompt_lookup_min"] == 1


def test_sglang_counts_the_root_as_a_draft_token(folders, tmp_path):
    (words,) = commands(exported("sglang", "a/b", folders.good, gpus=2, nodes=2), tmp_path)
    flags = [
        "--speculative-draft-model-path",
        "--speculative-num-steps",
        "--speculative-num-draft-tokens",
        "--tp-size",
        "--dist-init-addr",
    ]
    assert [after(flag, words) for flag in flags] == [folders.good, "3", "4", "4", "head:25000"]


def test_llama_cpp_shares_its_context_among_the_requests(folders, tmp_path):
    script = exported("llama.cpp", "a/b", folders.good, concurrency=4)
    convert_target, convert_draft, server = commands(script, tmp_path)
    assert convert_target[1:3] == ["--remote", "a/b"]
    assert convert_draft[1] == folders.good
    assert after("--outfile", convert_draft) == after("--model-draft", server)
    assert (after("--ctx-size", server), after("--spec-draft-n-max", server)) == ("2048", "3")


@pytest.mark.parametrize("draft", ["good", None])
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_the_transformers_configuration_runs_and_speculates(folders, draft, temperature):
    names = {}
    exec(exported("transformers", folders.target, draft and folders.good, temperature), names)
    tokens_scored = []
    names["model"].lm_head.register_forward_hook(
        lambda _head, _inputs, logits: tokens_scored.append(logits.shape[1])
    )
    prompt = names["ids"].repeat(1, 2)
    output = names["model"].generate(prompt, **names["options"])[0, prompt.shape[1] :].tolist()
    assert max(tokens_scored) == 4 and len(output) == 12
    plain = sl.generate(sl.load(folders.target), prompt[0], max_new_tokens=12).tokens
    assert (output == plain) == (not temperature)


@pytest.mark.parametrize("draft", ["good", None])
def test_our_own_configuration_runs_and_speculates(folders, draft):
    names = {}
    exec(exported("specdec-lab", folders.target, draft and folders.good, tokens=60), names)
    assert names["drafter"].k == 3 and names["runs"][0].proposed
