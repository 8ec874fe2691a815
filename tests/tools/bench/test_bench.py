import json
import random
import shutil
from math import log
from pathlib import Path
from statistics import mean

import pytest
from scipy.stats import t

import specdec_lab as sl
from specdec_lab import __main__ as cli
from specdec_lab import costs
from specdec_lab.course.toys import toy_pair
from specdec_lab.tools.bench import benchmark, command, metrics, report
from specdec_lab.tools.bench.benchmark import interleave
from specdec_lab.tools.bench.figure import speedup_figure
from specdec_lab.tools.bench.metrics import Answer
from specdec_lab.tools.bench.results import Results
from specdec_lab.tools.bench.turns import take_turns
from specdec_lab.utils.files import DATA
from tests.notebooks import ROOT
from tests.tiny import tiny, word_tokenizer
from tests.trained import NETWORKS, untrained


def cells(table, name):
    """Its line in the first table, or in the first for all tasks together."""
    lines = table.split("## All tasks")[-1].splitlines()
    line = next(line for line in lines if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line.strip("|").split("|")]


@pytest.fixture
def pass_clock(monkeypatch):
    """Time that moves only when a model runs: one second a pass, and a tenth for each token."""
    now = [0.0]
    forward = sl.Model.forward

    def ticking(model, request):
        now[0] += 1 + len(request.tokens) / 10
        return forward(model, request)

    monkeypatch.setattr(sl.Model, "forward", ticking)
    monkeypatch.setattr("specdec_lab.models.device.perf_counter", lambda: now[0])


def test_a_slow_down_shows_beside_full_acceptance(pass_clock):
    twin, _ = toy_pair()
    engines = [benchmark.ours(twin, {"plain": None, "twin": sl.ModelDrafter(twin)})]
    row = cells(report.summary(list(interleave(engines, [("toy", [0])], 21))), "twin")
    assert float(row[2].removesuffix("x")) < 1
    assert row[-2:] == ["100%", "1 of 1"]


def test_runs_that_take_turns_by_tokens_finish_together(pass_clock):
    target, draft = toy_pair()
    drafters = [None, sl.ModelDrafter(draft, 3)]
    for runs in take_turns(target, [0], drafters, by_tokens=True, max_new_tokens=40):
        assert abs(len(runs[0].tokens) - len(runs[1].tokens)) <= 4


def test_costs_are_ratios_of_passes(pass_clock):
    measured = costs.measure_costs(*toy_pair(), ks=[4])
    assert (measured.c, measured.verify_cost(4)) == pytest.approx((1, 1.5 / 1.1))


def test_the_reports_arithmetic():
    plain = Answer([1, 2, 3, 4], seconds=8, prefill_seconds=2, target_passes=4)
    other = Answer([1, 2, 3, 5], 4, prefill_seconds=2, target_passes=2, accepted=2, tested=4)
    row = cells(report.summary([("chat", {"plain": plain, "other": other})]), "other")
    assert row == ["other", "1.00", "2.00x", "1.50", "3.00x", "2.00", "50%", "0 of 1"]


def test_the_interval_is_paired_and_as_wide_as_the_prompts_differ():
    def ratio(gains):
        rows = [
            ("t", {"plain": Answer([0] * n, n * g, 0, n), "fast": Answer([0] * n, n, 0, n)})
            for n, g in enumerate(gains, 10)
        ]
        return metrics.speedup(rows, "fast", "plain")

    constant = ratio([2] * 9)
    mixed = ratio([1, 3] * 5)
    more = ratio([1, 3] * 40)
    assert (constant.low, constant.value, constant.high) == pytest.approx((2, 2, 2))
    assert 1 < mixed.low < more.low < 2 < more.high < mixed.high < 3
    assert ratio([1, 3] * 4).low is None


def test_an_interval_on_the_fewest_prompts_holds_the_true_ratio_19_times_in_20():
    rows = Results.load(DATA / "methods-1.7b.json").rows
    true = metrics.speedup(rows, "auto", "plain").value
    rng = random.Random(0)
    samples = (rng.choices(rows, k=metrics.MIN_PROMPTS) for _ in range(2000))
    ratios = [metrics.speedup(sample, "auto", "plain") for sample in samples]

    def coverage(width):
        return mean(
            abs(log(true / each.value)) <= width * log(each.high / each.value) for each in ratios
        )

    assert coverage(0.8) < 0.925 < coverage(1) < 0.975  # a bootstrap's is about 0.8 as wide
    for degrees in 5, 8, 100:
        assert metrics._student_quantile(degrees) == pytest.approx(t.ppf(0.975, degrees), rel=0.01)


def test_the_default_has_enough_prompts_for_an_interval(arguments, capsys):
    line = [*arguments[:5], "--max-new-tokens", "3", "--no-peers", "--profile", "small"]
    assert cli.main(line) == 0
    assert "(" in cells(capsys.readouterr().out, "draft, K=3")[2]
    assert cli.main([*line, "--limit", "6"]) == 0
    assert "(" not in cells(capsys.readouterr().out, "draft, K=3")[2]


class Remembers(sl.Drafter):
    def __init__(self):
        self.following = {}

    def propose(self, context):
        return sl.Draft.chain(self.following.get(context.tokens, []))

    def finish(self, context):
        for end in range(len(context.tokens)):
            self.following[context.tokens[:end]] = context.tokens[end : end + 3]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_benchmark_gives_the_same_counts_when_it_is_called_twice(temperature):
    target = sl.load(tiny(), tokenizer=word_tokenizer())
    drafters = {
        "suffix": sl.SuffixDrafter(),
        "shared": sl.SuffixDrafter(shared=True),
        "under a tier": sl.HierarchicalDrafter(target, sl.SuffixDrafter(shared=True)),
        "a reader's": Remembers(),
    }

    def counts():
        options = {"max_new_tokens": 12, "temperature": temperature}
        ((_, answers),) = sl.benchmark(target, drafters, ["w3 w14"], **options).rows
        return {name: (answer.tokens, answer.counts) for name, answer in answers.items()}

    assert counts() == counts()
    assert not drafters["under a tier"].lower.store.texts


def test_acceptance_by_position():
    target = sl.ToyModel([[0, 1, 0], [0, 0, 1], [1, 0, 0]])

    class WrongAtTheThird(sl.Drafter):
        def propose(self, context):
            return sl.Draft.chain((context.tokens[-1] + step) % 3 for step in (1, 2, 2, 2))

    engines = benchmark.ours(target, {"plain": None, "ours": WrongAtTheThird()})
    figures = metrics.figures([("toy", engines([0], 12))], "ours")
    assert figures.acceptance_by_position == [1, 1, 0]
    assert figures.identical == 1 and figures.peak_bytes > 0


def test_answers_of_one_token_have_no_rate_after_prefill():
    rows = [("$a|b_$", dict.fromkeys(["plain", "x"], Answer([1], 1, 1, 1)))] * 2
    assert cells(report.report(rows), "x")[3:5] == ["-", "-"]
    assert speedup_figure(rows)._repr_png_().startswith(b"\x89PNG")


def test_contenders_warm_up_then_take_turns_to_go_first():
    calls = []
    engines = [lambda ids, count, name=name: calls.append(name) or {} for name in "ab"]
    list(interleave(engines, [("one", [0]), ("two", [0])], 4))
    assert "".join(calls) == "ab" + "ab" + "ba"


@pytest.mark.slow
def test_the_command_with_its_peer(arguments, capsys, tmp_path):
    peers = ["--transformers", "plain", "assisted:2", "lookup"]
    assert cli.main([*arguments, "--k", "2", "4", *peers]) == 0
    output = capsys.readouterr().out
    for name in (
        "plain",
        "draft, K=2",
        "draft, K=4",
        *(f"transformers, {setting}" for setting in peers[1:]),
    ):
        assert cells(output, name)[-1] == "2 of 2"
    (path,) = tmp_path.glob("bench-results/*.json")
    saved = json.loads(path.read_text())
    assert saved["version"] == 1 and {"torch", "processor"} <= saved["machine"].keys()
    assert list(saved["tasks"]) == ["chat", "code writing"]
    twin, plain = (saved["overall"][f"transformers, {x}"] for x in ("assisted:2", "plain"))
    assert (twin["tokens_per_pass"], twin["acceptance_by_position"]) == (3, [1, 1])
    assert (plain["tokens_per_pass"], plain["accepted_of_proposed"]) == (1, None)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_command_with_every_method(arguments, capsys):
    options = ["--methods", *sl.METHODS, "--middle", arguments[2], "--tasks", "open writing"]
    for method in NETWORKS:
        untrained(method, sl.load(arguments[2])).save(Path(method))
    assert cli.main([*arguments, "--weights", "eagle"]) == 1
    assert 'for "eagle". Put that in --methods' in capsys.readouterr().err
    files = [method for method in NETWORKS if method != "dspark"]  # one file serves both
    assert cli.main([*arguments, *options, "--no-peers", "--weights", *files]) == 0
    output = capsys.readouterr().out
    for name in {*sl.METHODS, "ngram > draft", "draft > middle"} - {"draft", "hierarchical"}:
        assert cells(output, name)[-1] == "2 of 2"


@pytest.mark.slow
def test_sampling_settings_reach_the_decoders(arguments, tmp_path):
    def plain_tokens(*options):
        out = tmp_path / f"{len(list(tmp_path.glob('*.png')))}.json"
        assert cli.main([*arguments, "--no-peers", "--out", str(out), *options]) == 0
        return Results.load(out).rows[0][1]["plain"].tokens

    hot = ["--temperature", "2", "--verification", "block"]
    assert plain_tokens() == plain_tokens(*hot, "--top-k", "1") != plain_tokens(*hot)
    assert plain_tokens(*hot) != plain_tokens(*hot, "--seed", "1")


def test_the_settings_are_stored_as_the_release_stored_them(tmp_path, monkeypatch):
    """A run resumes only if they are equal."""
    monkeypatch.chdir(ROOT / "tests/released/files")
    out = tmp_path / "new.json"
    models = ["--target", "target", "--draft", "target", "--device", "cpu", "--no-peers"]
    prompts = ["--prompts", "prompts.txt", "--max-new-tokens", "8"]
    assert cli.main(["bench", *models, *prompts, "--out", str(out)]) == 0
    assert Results.load(out).settings == Results.load(Path("bench.json")).settings


def test_auto_without_a_draft(arguments, capsys):
    without = [*arguments[:3], *arguments[5:], "--no-draft", "--no-peers"]
    assert cli.main([*without, "--methods", "auto"]) == 0
    assert "\ndraft " not in capsys.readouterr().out
    assert cli.main(without) == 1


@pytest.mark.slow
@pytest.mark.parametrize("out", [[], ["--out", "deep/mine.json"]], ids=str)
def test_an_interrupt_keeps_the_finished_prompts_and_the_run_resumes(
    arguments, out, monkeypatch, capsys, tmp_path
):
    def one_prompt(*given, **options):
        yield next(interleave(*given, **options))
        raise KeyboardInterrupt

    line = [*arguments, "--no-peers", *out]
    with monkeypatch.context() as patch:
        patch.setattr(command, "interleave", one_prompt)
        assert cli.main(line) == 130
    assert cells(capsys.readouterr().out, "draft, K=3")[-1] == "1 of 1"
    (path,) = tmp_path.glob("*/*.json")
    first = Results.load(path).rows
    assert cli.main(line) == 0
    assert cells(capsys.readouterr().out, "draft, K=3")[-1] == "2 of 2"
    rows = Results.load(path).rows
    finished = path.read_bytes()
    assert rows[:1] == first and [task for task, _ in rows] == ["chat", "code writing"]
    assert cli.main(line) == 0
    assert cli.main([*line, "--max-new-tokens", "5"]) == bool(out)
    assert ("differs in: max_new_tokens" in capsys.readouterr().err) == bool(out)
    assert path.read_bytes() == finished


def new_weights(folder):
    tiny(seed=1, vocab_size=256, max_position_embeddings=512).save_pretrained(folder)


def a_chat_template(folder):
    (folder / "chat_template.jinja").write_text("> {{ messages[0].content }}", encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "change"), [(2, new_weights), (4, new_weights), (2, a_chat_template)]
)
def test_rows_are_never_added_to_those_of_another_model(
    arguments, role, change, monkeypatch, capsys, tmp_path
):
    def one_prompt(*given, **options):
        yield next(interleave(*given, **options))
        raise KeyboardInterrupt

    folder = shutil.copytree(arguments[role], tmp_path / "mine")
    arguments[role] = str(folder)
    line = [*arguments, "--no-peers"]
    assert cli.main([*line, "--out", "finished.json"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(command, "interleave", one_prompt)
        assert cli.main(line) == cli.main([*line, "--out", "begun.json"]) == 130
    change(folder)
    for out in "finished.json", "begun.json":
        assert cli.main([*line, "--out", out]) == 1
        assert f"differs in: the files of {folder}" in capsys.readouterr().err
    assert cli.main(line) == 0
    runs = [Results.load(path) for path in tmp_path.glob("bench-results/*.json")]
    assert sorted(len(run.rows) for run in runs) == [1, 2]


def test_a_figure_is_never_overwritten(arguments):
    line = [*arguments, "--no-peers", "--out", "mine.json"]
    assert cli.main(line) == 0
    Path("mine.png").write_bytes(b"with my notes on it")
    assert cli.main(line) == 0
    assert Path("mine.png").read_bytes() == b"with my notes on it"


@pytest.mark.parametrize(
    "content", ["my notes", "[1]", '{"format": "specdec-lab bench", "version": 2}']
)
def test_another_file_is_never_overwritten(arguments, content, tmp_path, capsys):
    (tmp_path / "mine.json").write_text(content)
    assert cli.main([*arguments, "--out", "mine.json"]) == 1
    assert "left alone" in capsys.readouterr().err
    assert (tmp_path / "mine.json").read_text() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--draft", "./absent"], "./absent is not a folder"),
        (["--methods", "adaptive", "--k", "2"], "--k is for draft"),
        (["--tasks", "poetry"], "Choose from: chat"),
        (["--temperature", "-1"], "temperature must be"),
        (["--transformers", "lookup:0"], "has no setting"),
        (["--draft-device", "cuda:99"], "no device"),
        (["--llama-cpp", "localhost"], "not a server's address"),
        (["--prompts", "absent.jsonl"], "not a file"),
        (["--out", "table.csv"], "JSON file"),
        (["--max-new-tokens", "600"], "exceeds the target's 512"),
    ],
    ids=str,
)
def test_errors_are_one_line(arguments, options, message, capsys, tmp_path):
    assert cli.main([*arguments, *options]) == 1
    error = capsys.readouterr().err
    assert error.startswith("specdec-lab: ") and message in error and error.count("\n") == 1
    assert not (tmp_path / "bench-results").exists()
