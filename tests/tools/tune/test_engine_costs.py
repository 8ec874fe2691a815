"""The engine's own costs, from stand-ins for its servers whose costs are known."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

import specdec_lab as sl
from specdec_lab.tools.bench.server import Reply
from specdec_lab.tools.tune import servers as engine_stages
from specdec_lab.tools.tune.cost_model import EngineCosts
from specdec_lab.tools.tune.engines import ENGINES, Setting
from specdec_lab.tools.tune.proposals import engine_drafter
from tests.tools.tune.tuning import tune

pytestmark = pytest.mark.slow

PASS_SECONDS = 0.1
DRAFT_TOKEN_SECONDS = 0.045  # where our decoder's draft token costs a twentieth of a pass
PROMPT_TOKEN_SECONDS = 0.01


@dataclass
class SlowEngine:
    """It decodes for real, and reports the times of an engine whose verification is costly."""

    target: sl.Model
    drafter: sl.Drafter | None
    slowdown: float = 1.0  # from other load on the machine
    name = model = "slow"

    def ask(self, ids, options):
        run = sl.generate(
            self.target, ids, drafter=self.drafter, max_new_tokens=options["max_tokens"]
        )
        first_token = PROMPT_TOKEN_SECONDS * len(ids)
        decoding = PASS_SECONDS * (run.target_passes - 1) + DRAFT_TOKEN_SECONDS * run.proposed
        decoding *= self.slowdown
        return Reply(
            first_token + decoding, first_token, len(run.tokens), run.accepted, run.proposed
        )

    def warm_up(self, options):
        pass

    def counters(self):
        return None


@pytest.fixture
def slow_engine(folders, clock, monkeypatch):
    target = sl.load(folders.target)
    drafts = {folders.good: sl.load(folders.good)}

    slowdowns = []  # of the plain server's first turns

    @contextmanager
    def server_for(plan, setting, context):
        if setting and plan.servers:
            setting = Setting(5, folders.good)
        before = clock.now  # so that its models do not use up the budget
        drafter = setting and engine_drafter(setting, ENGINES["llama.cpp"], target, drafts)
        yield SlowEngine(target, drafter, slowdowns.pop() if slowdowns and not setting else 1)
        clock.now = before

    monkeypatch.setattr(engine_stages, "server_for", server_for)
    monkeypatch.setattr("specdec_lab.tools.tune.check_servers", lambda plan: None)
    monkeypatch.setattr(engine_stages, "perf_counter", lambda: clock.now)
    return slowdowns


def predicted_for_held_out(advice):
    """The halves differ in acceptance, so this isolates the costs."""
    study = advice.study
    counts = advice.check.counts
    return study.engine_costs.speedup(advice.candidate, counts, study.request, 1).overall


def test_the_prediction_follows_the_engines_costs_and_not_ours(folders, slow_engine):
    options = {"engine": "llama.cpp", "max_new_tokens": 30}
    advice = tune(folders, "good", llama_server="llama-server", gguf=["t", "d"], **options)
    assert advice.expected == pytest.approx(advice.confirmed, rel=0.15)
    assert predicted_for_held_out(advice) == pytest.approx(advice.confirmed, rel=0.01)
    assert advice.speedup_range is None and "timed on llama.cpp" in repr(advice)
    with_our_costs = tune(folders, "good", **options)
    assert with_our_costs.expected > 1.25 * advice.confirmed
    assert "--model-draft d " in advice.config(candidate=True)


def test_running_servers_are_judged_at_their_own_k(folders, slow_engine):
    addresses = ["http://127.0.0.1:8000", "mine=http://127.0.0.1:8001"]
    advice = tune(folders, "good", engine="llama.cpp", servers=addresses, max_new_tokens=30)
    assert advice.candidate == Setting(5, folders.good)
    assert predicted_for_held_out(advice) == pytest.approx(advice.confirmed, rel=0.01)
    assert "--server off=http://127.0.0.1:8000 on=http://127.0.0.1:8001" in advice.comparison()


def test_a_program_that_fails_to_start_is_quoted(folders, clock, tmp_path):
    (tmp_path / "t.gguf").touch()
    options = {"llama_server": sys.executable, "gguf": [tmp_path / "t.gguf"], "max_new_tokens": 4}
    with pytest.raises(OSError, match="(?s)did not start. It said:.*--model"):
        tune(folders, engine="llama.cpp", **options)


SERVED = {"engine": "llama.cpp", "llama_server": "server", "gguf": ["t", "d"], "max_new_tokens": 30}


def test_a_slow_plain_probe_is_repeated(folders, slow_engine, monkeypatch):
    monkeypatch.setattr("specdec_lab.tools.tune.PROBING_ENDS", 0)  # time for one round
    slow_engine.append(1.5)
    advice = tune(folders, "good", **SERVED)
    costs = advice.study.engine_costs
    assert len(costs.plain.turns) == 3 and costs.pass_seconds == pytest.approx(PASS_SECONDS)
    assert predicted_for_held_out(advice) == pytest.approx(advice.confirmed, rel=0.01)


def test_a_draft_token_is_never_free(folders, slow_engine):
    slow_engine.extend([5] * 1000)
    advice = tune(folders, "good", **SERVED)
    assert advice.study.engine_costs.unpriced and "seemed free" in repr(advice)
    counts = advice.study.counts(advice.candidate)
    speedup = advice.study.speedups(None)[advice.candidate]
    assert speedup.after_prefill < 0.95 * counts.tokens_per_pass


def test_the_runner_up_is_raced_before_speculation_is_turned_off(folders, slow_engine, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "DRAFT_TOKEN_SECONDS", 0.07)
    monkeypatch.setattr(EngineCosts, "_cost", lambda *_: 0.01)  # so the longest draft comes first
    advice = tune(folders, "good", **SERVED)
    best, _ = advice.study.best(None)
    assert advice.candidate == advice.study.runner_up() and advice.candidate.k <= best.k / 2
    assert any(note.startswith(f"{best} was raced too, and gave 0.") for note in advice.notes)
