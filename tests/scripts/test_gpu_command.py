"""`python course.py gpu`, on the stand-in and with small shapes."""

import json
import os
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

import specdec_lab as sl
from scripts.gpu import command, costs, report, synthetic, timing
from specdec_lab.tools.profiles import GPU_DRAFT, GPU_TARGET, LARGEST, MIDDLE
from tests.released.stored import FILES, keys
from tests.stand_in import stand_in

pytestmark = pytest.mark.slow

NOT_NEEDED = ["IPython", "hypothesis", "ipywidgets", "jsonschema", "llguidance", "nbclient"]
NOT_NEEDED += ["nbformat", "psutil", "scipy"]


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    shapes = {GPU_TARGET: (256, 64, 2, 2), GPU_DRAFT: (128, 64, 1, 2)}
    monkeypatch.setattr(synthetic, "SHAPES", shapes)
    shared = {"vocab_size": 600, "num_key_value_heads": 1, "head_dim": 16}
    monkeypatch.setattr(synthetic, "SHARED_CONFIG", shared)
    monkeypatch.setattr(synthetic, "WEIGHT_SCALE", 0.1)  # so that the narrow heads are confident
    monkeypatch.setattr(timing, "NEW_TOKENS", 12)
    monkeypatch.setattr(timing, "LONG_CONTEXT", 200)
    monkeypatch.setattr(costs, "SHAPES", dict.fromkeys(costs.SHAPES, (32, 48, 2, 2, 1)))
    few = {"CONTEXTS": (4,), "WIDTHS": (1, 2), "DRAFT_LENGTHS": (2,), "BATCH_SIZES": (2,)}
    for name, value in (few | {"VOCABULARY": 64, "STEPS": 1, "WARM_UP_STEPS": 2}).items():
        monkeypatch.setattr(costs, name, value)


@pytest.mark.parametrize("alpha", [0, 0.5, 0.8, 1])
def test_both_drafters_have_the_acceptance_rate_that_was_set(tmp_path, alpha):
    folders = synthetic.write_pair(tmp_path, alpha, torch.device("cpu"), torch.float32)
    target, draft = map(sl.load, folders)
    eagle = sl.EagleDrafter(
        target, 3, weights=synthetic.eagle_for(target), width=1, min_probability=0
    )
    for drafter in sl.ModelDrafter(draft, 3), eagle:
        run = sl.generate(target, [0], drafter=drafter, max_new_tokens=300)
        assert run.tokens == list(range(1, 301))
        assert run.acceptance_rate == pytest.approx(alpha, abs=0.07)


def test_one_file_holds_every_stage_and_a_failure_stops_none(tmp_path, monkeypatch, capsys):
    def peer(name, target, draft, device, dtype, seconds):
        if name == timing.COMPILED:
            raise RuntimeError("no compiler")
        return timing.PEERS[name](target, draft, torch.device("cpu"), torch.float32)

    monkeypatch.setattr(timing, "time_peer", peer)
    monkeypatch.setattr(command, "run_tests", lambda *_: {"passed": 3, "failed": {}, "skipped": {}})
    path = tmp_path / "new" / "gpu.json"
    for_bench = ["--limit", "1", "--max-new-tokens", "4", "--methods", "draft"]
    with stand_in():
        assert command.main(["--random-weights", "--results", str(path), *for_bench]) == 1
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["tests"]["passed"]) == (1, 3)
    assert saved["errors"] == {timing.COMPILED: "RuntimeError: no compiler"}
    released = json.loads((FILES / "gpu.json").read_bytes())
    assert keys(saved) >= keys(released) and report.describe(released["synthetic"])
    record = saved["synthetic"]
    stock = [timing.EAGER, timing.ASSISTED, timing.REFERENCE_PLAIN, timing.REFERENCE_DRAFT]
    assert list(record["timings"]) == ["plain", "draft", "eagle", *stock]
    assert list(record["seconds"]) == [GPU_TARGET, LARGEST, MIDDLE]
    steps = record["seconds"][GPU_TARGET]["a step, by context"]["4"]
    assert list(steps) == ["plain", "draft, K=2", "eagle3, K=2", "dflash, K=15"]
    assert record["CUDA graphs"] and record["dtype"] == "torch.float16"
    assert [record["ratios"][name] is None for name in report.AIMS] == [False, True, False, False]
    assert len(saved["bench"]["rows"]) == 1
    printed = capsys.readouterr().out
    assert "Synthetic models" in printed
    assert re.search(r"\| eagle +\| [\d.]+ +\| 5 +\| \d+% +\| correct", printed)
    assert re.search(r"torch.compile +\| 1.00 +\| not measured", printed)


def test_the_summary_of_the_tests(tmp_path, monkeypatch):
    folder = tmp_path / "tests" / "device"
    folder.mkdir(parents=True)
    (folder / "test_some.py").write_text(
        "import pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_right(): assert 1 + 1 == 2\n"
        "def test_wrong(): raise ValueError('a fault')\n"
        "def test_left_out(): pytest.skip('out of time')\n"
    )
    monkeypatch.setattr(command, "ROOT", tmp_path)
    assert command.run_tests(tmp_path, time_limits=True) == {
        "passed": 1,
        "skipped": {"out of time": 1},
        "failed": {"test_wrong": "ValueError: a fault"},
    }


def test_a_peer_that_runs_out_of_time_is_not_measured(tmp_path):
    assert timing.time_peer(timing.EAGER, tmp_path, tmp_path, "cpu", torch.float32, 0) is None


def test_the_ratios():
    speeds = {"plain": 120, "draft": 180, "eagle": 300, timing.EAGER: 40, timing.COMPILED: 100}
    record = {
        "timings": {name: {"median": speed} for name, speed in speeds.items()},
        "theory.speedup": 2,
    }
    assert list(report.ratios(record).values()) == [3, 1.2, 0.75, 2.5]


def test_bad_options_are_refused_before_any_work(tmp_path, capsys):
    kept = tmp_path / "kept.json"
    kept.write_text("mine")
    for options, cause in (["--alpha", "80"], "from 0 to 1"), (["--results", str(kept)], "exists"):
        with pytest.raises(SystemExit):
            command.main(options)
        assert cause in capsys.readouterr().err
    assert kept.read_text() == "mine"


def test_the_command_and_its_tests_need_few_packages():
    code = f"""
import sys, pytest, torch
sys.modules.update(dict.fromkeys({NOT_NEEDED}))  # importing one now fails
from scripts.gpu.command import describe_machine
assert describe_machine(torch.device("cpu"))["memory"] == "unknown"
chosen = "stand-in and (plain or (grammars and auto) or test_bench)"
sys.exit(pytest.main(["-q", "tests/device", "-k", chosen]))
"""
    plugins_off = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=command.ROOT, env=plugins_off, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]


def test_tests_that_there_was_no_time_for_are_a_failure(tmp_path, monkeypatch):
    summary = {"passed": 3, "failed": {}, "skipped": {"out of time": 40}}
    monkeypatch.setattr(command, "run_tests", lambda *_: summary)
    monkeypatch.setattr(command, "run_synthetic", Mock(side_effect=KeyboardInterrupt))
    path = tmp_path / "gpu.json"
    with stand_in(), pytest.raises(KeyboardInterrupt):
        command.main(["--random-weights", "--results", str(path)])
    assert "40 were not run" in json.loads(path.read_bytes())["errors"]["tests"]
