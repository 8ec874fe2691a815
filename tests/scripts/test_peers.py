"""The search for a peer's best setting, on a made-up peer, and what is stored of a race."""

from contextlib import contextmanager
from types import SimpleNamespace

from scripts.peers import recording, search
from scripts.peers.programs import OPENVINO, Build, Setting
from specdec_lab.tools.bench.metrics import Answer, speedup


def test_the_search_weighs_prefill_as_the_race_will(monkeypatch, tmp_path):
    quick_start, quick_tokens = Build(OPENVINO, "a"), Build(OPENVINO, "b")

    def answer(setting, ids, count):
        prefill, token = {"a": (1, 0.04), "b": (2, 0.02)}[setting.build.weights]
        token *= 0.9 if setting.drafting == {"num_assistant_tokens": 2} else 1
        return {str(setting): Answer([0] * count, prefill + (count - 1) * token, prefill, 0)}

    @contextmanager
    def running(build, folder):
        yield SimpleNamespace(answer=answer)

    monkeypatch.setattr(search, "running", running)
    # The first is the faster over a trial's 40 tokens, and the second over the race's 128.
    best = search.search([quick_start, quick_tokens], [("qa", [1, 2])], tmp_path)
    assert best == Setting(quick_tokens, {"num_assistant_tokens": 2})


def test_a_stored_race_has_the_same_ratios_and_no_text():
    row = "qa", {"ours": Answer([777] * 5, 2, 1, 3), "theirs": Answer([777] * 4, 6, 2, 0)}
    stored = recording.without_text(row)
    assert "777" not in str(stored)
    for after_prefill in False, True:
        ratios = [
            speedup(rows, "ours", "theirs", after_prefill)
            for rows in ([row], recording.rows_of({"rows": [stored]}))
        ]
        assert ratios[0] == ratios[1]
