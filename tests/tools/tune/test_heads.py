import json
import shlex
from dataclasses import replace

import pytest

import specdec_lab as sl
from specdec_lab.tools.bench.turns import after_prefill
from specdec_lab.tools.tune.compatibility import UNCONVERTED, head_problem, load_head
from specdec_lab.tools.tune.cost_model import Latencies, Latency, MeanRequest
from specdec_lab.tools.tune.engines import ENGINES, Head, Setting
from specdec_lab.tools.tune.export import Export
from specdec_lab.tools.tune.proposals import Replayer, engine_drafter, replay
from specdec_lab.trace import Counts
from tests.tiny import tiny
from tests.trained import untrained

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_a_replay_counts_what_a_run_does(method, tmp_path):
    target = sl.load(tiny(vocab_size=3, seed=2))
    untrained(method, target).save(tmp_path / "head")
    head, model = load_head(str(tmp_path / "head"), target)
    prompt = [0, 1, 2, 1]
    answer = sl.generate(target, prompt, max_new_tokens=80)  # more than a chunk
    proposals = Replayer(target, prompt, answer, sl.Sampler(), True).of_head(model)
    drafter = engine_drafter(Setting(3, head=head), ENGINES["vllm"], target, {head.name: model})
    counts = after_prefill([sl.generate(target, prompt, drafter=drafter, max_new_tokens=80)])
    replayed = replay(proposals, 3)
    assert (replayed.accepted, replayed.proposed) == (counts.accepted, counts.proposed)
    assert 0 < counts.accepted < counts.proposed


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_replay_counts_what_a_block_drafter_does(method, engine, tmp_path):
    target = sl.load(tiny(vocab_size=3, seed=2, num_hidden_layers=6))
    folder = sl.export(method, target, tmp_path / "head", weights=untrained(method, target))
    head, model = load_head(str(folder), target)
    assert (head.method, head.largest_k) == (method, 7)
    prompt = [0, 1, 2, 1]
    answer = sl.generate(target, prompt, max_new_tokens=40)
    proposals = Replayer(target, prompt, answer, sl.Sampler(), True).of_block(model)
    drafter = engine_drafter(Setting(7, head=head), ENGINES[engine], target, {head.name: model})
    counts = after_prefill([sl.generate(target, prompt, drafter=drafter, max_new_tokens=40)])
    replayed = replay(proposals, 7)
    assert (replayed.accepted, replayed.proposed) == (counts.accepted, counts.proposed)
    assert 0 < counts.accepted < counts.proposed


def test_a_block_head_is_charged_one_pass_whatever_k_is():
    flat = Latency(lambda tokens: 1.0, lambda tokens: 0.0)
    latencies = Latencies(flat, {"head": flat})
    counts = Counts(tokens=30, passes=10, proposed=50, tested=28, accepted=20)
    for method, draft_passes in ("dspark", 1), ("eagle3", 5):
        setting = Setting(5, head=Head("head", method, "speculators", 1))
        speedup = latencies.speedup(setting, counts, MeanRequest(10, 10), concurrency=1)
        assert speedup.after_prefill == pytest.approx(3 / (1 + draft_passes))


def test_heads_are_candidates_with_a_configuration_for_each_engine(folders, clock, tmp_path):
    target = sl.load(folders.target)
    files = {
        method: str(tmp_path / f"my {method}") for method in ("eagle3", "mtp", "medusa", "dflash")
    }
    for method, file in files.items():
        untrained(method, target).save(tmp_path / file)
    prompts = ["one", "two", "three", "four"]
    options = {"engine": "vllm", "max_new_tokens": 6, "budget": 1000}
    advice = sl.tune(folders.target, prompts, heads=list(files.values()), **options)
    head, block = advice.study.heads
    assert f"eagle3 {files['eagle3']}" in repr(advice)
    assert "only from the model's own checkpoint" in advice.notes[0]
    assert 'It is for "medusa"' in advice.notes[1]

    def export(head):
        return Export(advice.study.plan, folders.target, Setting(3, head=head), 2048, "float32")

    def value(engine, head, flag):
        words = shlex.split(export(head).text(engine).replace("\\\n", ""), comments=True)
        return words[words.index(flag) + 1] if flag in words else None

    vllm = {"method": "eagle3", "model": "eagle3-speculators", "num_speculative_tokens": 3}
    assert json.loads(value("vllm", head, "--speculative-config")) == vllm
    assert value("vllm", head, "--weights") == files["eagle3"]
    assert value("vllm", replace(head, format="speculators"), "--weights") is None
    assert value("sglang", replace(head, format="speculators"), "--format") == "authors"
    assert value("sglang", head, "--speculative-algorithm") == "EAGLE3"
    assert value("llama.cpp", head, "--spec-type") == "draft-eagle3"
    assert value("llama.cpp", head, "--target-model-dir") == folders.target
    exec(export(head).text("specdec-lab"), names := {})
    assert names["runs"][0].proposed

    own = replace(head, name=folders.target, method="mtp", format="checkpoint")
    vllm = {"method": "mtp", "num_speculative_tokens": 3}
    assert json.loads(value("vllm", own, "--speculative-config")) == vllm
    assert value("sglang", own, "--speculative-algorithm") == "NEXTN"
    assert value("llama.cpp", own, "--spec-type") == "draft-mtp"
    assert value("llama.cpp", own, "--model-draft") is None

    assert f"dspark {files['dflash']}" in repr(advice)
    assert json.loads(value("vllm", block, "--speculative-config"))["method"] == "dspark"
    assert value("llama.cpp", block, "--format") == "speculators"
    assert value("llama.cpp", block, "--spec-type") == "draft-dspark"
    assert value("llama.cpp", replace(block, method="dflash"), "--format") == "authors"
    assert value("sglang", block, "--speculative-algorithm") == "DSPARK"
    assert value("sglang", block, "--speculative-num-steps") is None
    assert value("sglang", block, "--speculative-dspark-block-size") == "3"
    assert "among 4 GPUs" in head_problem(replace(block, attention_heads=5), ENGINES["vllm"], 4)
    published = replace(block, name="owner/head", method="dflash", format="authors")
    assert value("llama.cpp", published, "--local-dir") == "head"
    assert value("vllm", published, "--format") is None
    windowed = replace(published, format="speculators", options=frozenset({UNCONVERTED}))
    assert "authors' format" in head_problem(windowed, ENGINES["llama.cpp"])
    assert head_problem(windowed, ENGINES["vllm"]) is None
    exec(export(block).text("specdec-lab"), names := {})
    assert max(step.proposed for step in names["runs"][0].steps) == 3

    newer = replace(head, options=frozenset({"norm_output"}))
    assert "norm_output" in head_problem(newer, ENGINES["llama.cpp"])
    assert head_problem(newer, ENGINES["vllm"]) is None
