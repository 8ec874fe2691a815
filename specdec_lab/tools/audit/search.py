"""The search for a counter-example: small cases first, then cases as deep as the subject drafts."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from specdec_lab.draft import Drafter
from specdec_lab.sampling import Sampler
from specdec_lab.tools.audit import cases, deep_cases, subjects
from specdec_lab.tools.audit.cases import Case
from specdec_lab.tools.audit.comparing import compare
from specdec_lab.tools.audit.coverage import Coverage
from specdec_lab.tools.audit.depth import Plan, ProbeFailed, plan_for
from specdec_lab.tools.audit.findings import Comparison
from specdec_lab.tools.audit.pinning import PinnedCase
from specdec_lab.tools.audit.steps import VocabularyMismatch

FRESH_RUNS = 200  # that an unused drafter must survive, for its state to be blamed for an error
MAX_CHEAP_RUNS = 200  # a subject that needs more for a pinned case is not swept again with filters


class Search:
    def __init__(self, kind: str, subject: Any, samples: int, on_case: Callable[[], Any]) -> None:
        self.kind = kind
        self.subject = subject
        self.samples = samples
        self.on_case = on_case
        self.comparisons: list[Comparison] = []
        self.modes_tested: set[str] = set()  # "greedy", "sampled": a draft token was verified in it
        self.vocabulary_mismatch: str | None = None  # how a drafter's ids or q did not fit a case
        self.keeps_state = False  # did a drafter fail only because of its earlier cases?
        self._unused = subject.snapshot() if isinstance(subject, Drafter) else None
        self._depth_drafted: dict[bool, int] = {}  # by whether decoding is greedy

    @property
    def failed(self) -> bool:
        """Has a counter-example been found?"""
        return bool(self.comparisons and self.comparisons[-1].differing())

    @property
    def stopped(self) -> bool:
        return self.failed or bool(self.vocabulary_mismatch)

    def try_cases(self, new_cases: Iterable[Case]) -> list[Comparison]:
        """Stops at the first counter-example. Returns the new comparisons."""
        first_new = len(self.comparisons)
        for case in new_cases:
            if self.failed:
                break
            comparison = compare(self.kind, self.subject, case, self.samples, self.modes_tested)
            mismatch = None
            if comparison.error and self.kind == "drafter":
                self._blame_state(case)
                mismatch = subjects.vocabulary_mismatch(self.subject, case, self.samples)
            if mismatch:  # go on, since a case with a larger vocabulary may still fit
                self.vocabulary_mismatch = self.vocabulary_mismatch or mismatch
            else:
                self.comparisons.append(comparison)
            self.on_case()
        return self.comparisons[first_new:]

    def try_deep_cases(self, custom_case: Case | None) -> None:
        """Sampled, and then greedy, since a subject may draft to another depth in each."""
        for settings in cases.SAMPLED, cases.GREEDY:
            if self.stopped:
                return
            base = deep_cases.base_case(custom_case, settings)
            try:
                plan = plan_for(self.kind, self.subject, base)
            except ProbeFailed as failure:
                self.record_error(failure.case, failure.__cause__ or failure)
                return
            self._depth_drafted[base.greedy] = plan.depth_drafted
            self._try_plan(base, plan, on_toys=custom_case is None)

    def record_error(self, case: Case, error: BaseException) -> None:
        self._blame_state(case)
        if isinstance(error, VocabularyMismatch):
            self.vocabulary_mismatch = str(error)
        else:
            self.comparisons.append(Comparison.of_crash(case, {}, error))

    def _blame_state(self, case: Case) -> None:
        """After an error: would the drafter have passed this case, had it seen no other?"""
        if self._unused and not self.vocabulary_mismatch:
            with suppress(Exception):
                for seed in range(FRESH_RUNS):
                    sampler = Sampler(**case.settings, seed=seed)
                    subjects.run_drafter(self._unused.snapshot(), case, sampler)
                self.keeps_state = True

    def depths(self) -> tuple[int | None, int | None]:
        """The depth covered and the depth drafted, or None if the deep cases were not finished.

        If greedy or sampled decoding was not covered as deep as it drafts, the lesser one counts.
        """
        if self.stopped or not self._depth_drafted:
            return None, None
        drafted = self._depth_drafted
        covered = {greedy: self._depth_covered(greedy) for greedy in drafted}
        deepest = max(*drafted.values(), *covered.values())
        incomplete = [covered[greedy] for greedy in drafted if covered[greedy] < drafted[greedy]]
        return min(incomplete, default=deepest), deepest

    def _try_plan(self, base: Case, plan: Plan, on_toys: bool) -> None:
        first_sweep = self._try_sweep(deep_cases.sweep(base, plan), plan)
        is_cheap = all(
            comparison.samples is None and comparison.runs <= MAX_CHEAP_RUNS
            for comparison in first_sweep
        )
        is_covered = self._depth_covered(base.greedy) >= plan.depth_drafted
        if on_toys and (is_cheap or not is_covered):
            self._try_sweep(deep_cases.confident_cases(base, plan), plan)
        if on_toys and base.greedy:
            self.try_cases(deep_cases.unpinned_greedy_cases(plan))
        if is_cheap and not base.greedy:
            self.try_cases(deep_cases.filtered_cases(base, plan))
            self.try_cases(deep_cases.shortened_cases(base, plan))

    def _try_sweep(self, sweep: Iterable[PinnedCase], plan: Plan) -> list[Comparison]:
        """Sampling is slow, so stop at the first depth that most of the samples do not reach."""
        comparisons = []
        for case in sweep:
            for comparison in self.try_cases([case]):
                comparisons.append(comparison)
                is_unreached = comparison.samples and comparison.coverage == Coverage()
                if is_unreached and min(case.free) >= plan.start:
                    return comparisons
        return comparisons

    def _depth_covered(self, greedy: bool) -> int:
        coverage = Coverage()
        for comparison in self.comparisons:
            if comparison.case.greedy == greedy:
                coverage |= comparison.coverage
        return coverage.depth
