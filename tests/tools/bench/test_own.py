"""A reader's own drafter, chat template and results file, in the benchmark."""

import json
import sys
from datetime import datetime
from pathlib import Path

import pytest

import specdec_lab as sl
from scripts.gpu.synthetic import byte_tokenizer
from specdec_lab import __main__ as cli
from specdec_lab.course.toys import toy_pair
from specdec_lab.tools.bench import command
from specdec_lab.tools.bench.results import Results
from tests.tiny import tiny

MINE = """
import specdec_lab as sl

class Repeat(sl.Drafter):
    def propose(self, context):
        return sl.Draft.chain(context.tokens[-1:])

class WithDraft(sl.ModelDrafter):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)

class Needy(Repeat):
    def __init__(self, table): ...

class Unfinished(sl.Drafter): ...
"""


@pytest.fixture
def line(arguments, monkeypatch):
    Path("mine.py").write_text(MINE, encoding="utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield [*arguments, "--no-peers", "--out", "r.json"]
    sys.modules.pop("mine", None)


def test_own_classes_are_timed_with_and_without_a_draft(line):
    assert cli.main([*line, "--methods", "mine.py:Repeat", "mine:WithDraft"]) == 0
    overall = json.loads(Path("r.json").read_text(encoding="utf-8"))["overall"]
    assert overall["mine.py:Repeat"]["identical"] == overall["mine:WithDraft"]["identical"] == 2
    assert overall["mine:WithDraft"]["tokens_per_pass"] > 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:Repeat", "Cannot import"),
        ("mine:Absent", "Cannot import"),
        ("mine:Needy", "needs the argument 'table'"),
        ("mine:Unfinished", "with `propose`"),
        ("mine:sl", "subclass"),
    ],
)
def test_a_wrong_class_is_refused_before_any_model_is_loaded(
    line, name, message, monkeypatch, capsys
):
    monkeypatch.delattr(command, "load")
    assert cli.main([*line, "--methods", name]) == 1
    assert message in capsys.readouterr().err


def test_the_function(model_folder):
    target = sl.load(model_folder)
    prompts = ["one", ("sums", "1 + 1")]
    result = sl.benchmark(target, {"twin": sl.ModelDrafter(target, 3)}, prompts, max_new_tokens=9)
    assert [task for task, _ in result.rows] == ["prompts", "sums"]
    assert (result.figures("twin").identical, result.figures("twin").tokens_per_pass) == (2, 3)
    assert "| twin" in repr(result) and result.picture()._repr_png_()
    with pytest.raises(ValueError, match="baseline"):
        sl.benchmark(target, {"plain": sl.NgramDrafter()}, prompts)


def test_a_template_gets_its_options_and_the_same_date_on_every_day(tmp_path, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }} {{ mood }}"
    tokenizer.save_pretrained(tmp_path)
    tiny(vocab_size=256).save_pretrained(tmp_path)
    prompts = []
    interleave = command.interleave

    def spy(contenders, encoded, *rest, **options):
        prompts.extend(tokenizer.decode(ids) for _, ids in encoded)
        return interleave(contenders, encoded, *rest, **options)

    monkeypatch.setattr(command, "interleave", spy)
    line = ["bench", "--target", str(tmp_path), "--methods", "ngram", "--no-peers", "--limit", "1"]
    line += ["--max-new-tokens", "2", "--out", str(tmp_path / "out" / "r.json")]
    assert cli.main([*line, "--chat-template-kwargs", '{"mood": "calm"}']) == 0
    assert prompts == ["2026-01-01 calm"] != [f"{datetime.now():%Y-%m-%d} calm"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda rows: rows[0].update(answers={}),
        lambda rows: rows[-1]["answers"].pop("plain"),
        lambda rows: rows[0]["answers"]["plain"].update(seconds="soon"),
        lambda rows: rows[0]["answers"]["plain"].update(tokens=None),
        lambda rows: rows[0].update(task=[]),
    ],
)
def test_a_damaged_results_file_is_named_on_opening(damage, tmp_path):
    content = json.loads(
        Path(__file__).parents[2].joinpath("released/files/bench.json").read_text()
    )
    damage(content["rows"])
    path = tmp_path / "r.json"
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="r.json is not a results file.*damaged"):
        Results.load(path)


def test_any_two_decoders_are_compared_and_a_finished_run_is_not_timed_again(line, capsys):
    line += ["--methods", "draft", "--k", "1", "3"]
    assert cli.main([*line, "--over", "draft, K=2"]) == 1
    assert "Choose from: plain; draft, K=1; draft, K=3" in capsys.readouterr().err
    assert cli.main(line) == 0
    saved = Path("r.json").read_bytes()
    assert cli.main([*line, "--over", "draft, K=1"]) == 0
    assert Path("r.json").read_bytes() == saved
    last_line = capsys.readouterr().out.splitlines()[-1]
    # The draft is the target. Nine tokens take five passes with K = 1, and three with K = 3.
    assert [cell.strip() for cell in last_line.split("|")][1::3] == ["draft, K=3", "1.67x"]


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_a_benchmark_is_saved_and_opened(tmp_path, temperature):
    target, draft = toy_pair()
    drafters = {"short": sl.ModelDrafter(draft, 1), "long": sl.ModelDrafter(draft, 4)}
    prompts = [*target.words, *(f"the {word}" for word in target.words)]
    result = sl.benchmark(target, drafters, prompts, max_new_tokens=20, temperature=temperature)
    lengths = [result.figures(name).tokens_per_pass for name in ("long", "short")]
    ratio = result.compare("long", over="short").tokens_per_pass
    assert 1 < ratio.low < ratio.value == pytest.approx(lengths[0] / lengths[1])
    assert result.compare("long").speedup == result.figures("long").speedup

    result.save(tmp_path / "new" / "r.json")
    opened = sl.Benchmark.load(tmp_path / "new" / "r.json")
    assert (opened.rows, opened.greedy, repr(opened)) == (
        result.rows,
        not temperature,
        repr(result),
    )
    with pytest.raises(ValueError, match="exists already"):
        result.save(tmp_path / "new" / "r.json")
