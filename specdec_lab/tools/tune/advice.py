"""What `tune` found, and the recommendation that follows from it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from specdec_lab.tools.own_drafter import is_own_drafter
from specdec_lab.tools.tune.comparison import comparison
from specdec_lab.tools.tune.compatibility import ModelInfo, draft_problem, tensor_parallel_problem
from specdec_lab.tools.tune.cost_model import Latencies, MeanRequest, Speedup, predict_latencies
from specdec_lab.tools.tune.engine_costs import EngineCosts
from specdec_lab.tools.tune.engines import Engine, Head, Setting, find_engine
from specdec_lab.tools.tune.export import Export
from specdec_lab.tools.tune.heads import head_problem
from specdec_lab.tools.tune.plan import Card, Plan
from specdec_lab.tools.tune.verdict import MIN_SPEEDUP, Kind, verdict_on
from specdec_lab.trace import Counts
from specdec_lab.utils.files import require_new_file, write_atomically

if TYPE_CHECKING:
    from specdec_lab.tools.plotting.style import Picture

# An assumption, for an engine that was not timed: each of its draft tokens may cost up to this many
# plain passes more than ours. docs/performance.md has llama.cpp's measured figure.
MAX_EXTRA_COST = 0.3
MIN_CONTEXT = 2048  # tokens, in an exported configuration


@dataclass(frozen=True)
class Study:
    """What was learnt from the first half of the prompts. A `card` of None is this machine."""

    plan: Plan
    target: ModelInfo
    drafts: dict[str, ModelInfo]  # those that can be used
    request: MeanRequest
    max_length: int  # of a request, in tokens
    counts_by_answer: dict[Setting, list[tuple[str, Counts]]]  # each answer's task and counts
    measured: Latencies  # of our own decoder, or of transformers
    device_type: str = "cpu"  # that they were measured on
    engine_costs: EngineCosts | None = None

    @property
    def heads(self) -> list[Head]:
        """Those that can be used."""
        return list(dict.fromkeys(each.head for each in self.counts_by_answer if each.head))

    @property
    def is_prediction(self) -> bool:
        """Do our decoder's timings, or a roofline, stand in for an engine that was not timed?"""
        plan = self.plan
        return bool(plan.card) or not (plan.engine.runs_in_python or self.engine_costs)

    def context_length(self, setting: Setting | None = None) -> int:
        """For a server: the longest request, rounded up to a power of two."""
        next_power_of_two = 1 << self.max_length.bit_length()
        max_positions = min(model.max_positions for model in self.models(setting))
        return int(min(max(MIN_CONTEXT, next_power_of_two), max_positions))

    def counts(self, setting: Setting) -> Counts:
        """The setting's counts, over all the answers."""
        return sum((counts for _, counts in self.counts_by_answer[setting]), Counts())

    def models(self, setting: Setting | None) -> list[ModelInfo]:
        if setting and setting.draft:
            return [self.target, self.drafts[setting.draft]]
        return [self.target]

    def latencies(self, card: Card | None) -> Latencies:
        if card is None:
            return self.measured
        return predict_latencies(self.target, self.drafts, self.plan, card, self.heads)

    def speedups(self, card: Card | None, extra_cost: float = 0.0) -> dict[Setting, Speedup]:
        latencies = replace(self.latencies(card), extra_cost=extra_cost)
        costs = self.engine_costs if self.engine_costs and card is None else latencies
        concurrency = self.plan.concurrency
        return {
            setting: costs.speedup(setting, self.counts(setting), self.request, concurrency)
            for setting in self.counts_by_answer
            if card is None or not is_own_drafter(setting.method)  # its cost there is unknown
        }

    def ranking(self, card: Card | None) -> list[Setting]:
        """The best first. For a prediction, that is the best in the middle of the range."""
        is_range = card or self.is_prediction
        speedups = self.speedups(card, MAX_EXTRA_COST / 2 if is_range else 0.0)
        return sorted(speedups, key=lambda setting: -speedups[setting].overall)

    def best(self, card: Card | None) -> tuple[Setting, Speedup]:
        setting = self.ranking(card)[0]
        return setting, self.speedups(card)[setting]

    def runner_up(self) -> Setting | None:
        """The best of the settings that are unlike the best one, if a race can tell them apart."""
        if self.plan.card or self.plan.servers:  # a running server has one setting
            return None
        best, *others = self.ranking(None)
        unlike = (
            each
            for each in others
            if each.source != best.source or not best.k / 2 < each.k < 2 * best.k
        )
        return next(unlike, None)

    def speedup_range(self, setting: Setting, card: Card | None) -> tuple[float, float] | None:
        if not (card or self.is_prediction):
            return None
        low, high = (self.speedups(card, extra)[setting].overall for extra in (MAX_EXTRA_COST, 0))
        return low, high


@dataclass(frozen=True)
class Confirmation:
    """A setting, run on the held-out half."""

    setting: Setting
    prompts: int
    counts: Counts
    speedup: Speedup
    timed: bool  # False: only the counts are new, and the speed-up is from the study's latencies


@dataclass(frozen=True, repr=False)
class Advice:
    study: Study
    check: Confirmation | None  # None where the engine cannot speculate at this concurrency
    notes: list[str]
    machine: dict[str, str]
    dtype: str
    seconds: float

    @property
    def expected(self) -> float:
        """The candidate's speed-up, prefill included, on the prompts it was chosen on."""
        return self.study.speedups(self.study.plan.card)[self.candidate].overall

    @property
    def confirmed(self) -> float | None:
        """The same, on the held-out prompts."""
        return self.check.speedup.overall if self.check else None

    @property
    def candidate(self) -> Setting:
        """The best setting, whether or not it pays."""
        return self.check.setting if self.check else self.study.best(self.study.plan.card)[0]

    @property
    def setting(self) -> Setting | None:
        """The candidate, if it showed a gain on both halves. `verdict` says how sure that is."""
        return self.candidate if min(self.expected, self.confirmed or 0) >= MIN_SPEEDUP else None

    @property
    def speedup_range(self) -> tuple[float, float] | None:
        """The candidate's lowest and highest speed-up, in an engine whose costs are unknown."""
        return self.study.speedup_range(self.candidate, self.study.plan.card)

    @property
    def verdict(self) -> Kind:
        return verdict_on(self).kind

    def config(self, engine: str | None = None, *, candidate: bool = False) -> str:
        """How to start `engine`, by default the one tuned for, with its nearest setting.

        With `candidate`, speculation is on even if it showed no gain.
        """
        name = engine or self.study.plan.engine_name
        chosen = find_engine(name)
        setting = self.candidate if candidate else self.setting
        if problem := self._problem_with(chosen, setting):
            return f"# {problem}"
        return self._export(chosen, setting).text(name)

    def comparison(self) -> str:
        """A shell script that times the candidate against plain decoding, in the engine."""
        return comparison(self._export(self.study.plan.engine, self.candidate))

    def _export(self, engine: Engine, setting: Setting | None) -> Export:
        study = self.study
        lacks_suffix = setting and setting.method == "suffix" and not engine.has_suffix_decoding
        if setting and (lacks_suffix or setting.lookup and setting.lookup not in engine.lookups):
            usable = [lookup for lookup in engine.lookups if lookup.min_draft_tokens <= setting.k]
            setting = Setting(setting.k, lookup=usable[0])
        context = study.context_length(setting)
        return Export(study.plan, study.target.name, setting, context, self.dtype)

    def picture(self) -> "Picture":
        from specdec_lab.tools.tune.page import picture  # matplotlib is slow to import

        return picture(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report, as one HTML file. An existing file is never replaced."""
        from specdec_lab.tools.tune.page import page

        path = Path(path)
        require_new_file(path, new_folders=True, option="file name")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page(self))

    def __repr__(self) -> str:
        from specdec_lab.tools.tune.summary import summary  # which imports this file

        return summary(self)

    def _problem_with(self, engine: Engine, setting: Setting | None) -> str | None:
        study = self.study
        plan = study.plan
        if setting and is_own_drafter(setting.method) and engine is not plan.engine:
            return f"{engine.title} cannot run your own drafter."
        if setting and plan.concurrency > 1 and not engine.speculates_in_batches:
            return f"{engine.title} speculates for only one request at a time."
        if problem := plan.multi_gpu_problem(engine):
            return problem
        if problem := tensor_parallel_problem(study.target, engine, plan):
            return problem
        if setting and setting.head:
            return head_problem(setting.head, engine, plan.total_gpus)
        if setting and setting.draft:
            draft = study.drafts[setting.draft]
            if problem := draft_problem(study.target, draft, engine, plan, study.max_length):
                return f"The draft does not suit {engine.title}. {problem}"
        return None
