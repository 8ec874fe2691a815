"""Compare a subject's output distribution with the target's, case by case, until they differ.

The subject is what is audited: a drafter, an acceptance rule or a whole decoder.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from specdec_lab.draft import Drafter
from specdec_lab.models.base import Model, require_model
from specdec_lab.models.toy import ToyModel
from specdec_lab.sampling import Sampler
from specdec_lab.tools.audit import cases, subjects
from specdec_lab.tools.audit.cases import Case
from specdec_lab.tools.audit.distributions import seeded_global_rngs
from specdec_lab.tools.audit.findings import Audit
from specdec_lab.tools.audit.search import Search
from specdec_lab.tools.audit.steps import RecordingDrafter
from specdec_lab.utils.checks import whole_number
from specdec_lab.utils.progress import progress_bar

MAX_VOCAB_SIZE = 8
LONG_RUN = 600  # tokens, to measure a drafter's acceptance rate
RULE_TRIALS = 1000  # draft tokens, to measure a rule's


def audit(
    drafter: Drafter | Callable[[Model, Model], Drafter] | None = None,
    *,
    rule: Callable[..., int] | None = None,
    decoder: Callable[..., Iterable[int]] | None = None,
    target: Model | None = None,
    draft: Model | None = None,
    samples: int = 2000,
) -> Audit:
    """Say whether one of these is lossless, and if it is not, show the smallest case found.

    `drafter` is a Drafter, or a function `(target, draft)` that makes one for two toy models.
    `rule(p, q, draft_token, sampler)` returns the token to emit. p and q are (vocab,), and the
    draft token was drawn from q.
    `decoder(target, draft, prompt, count, sampler)` returns up to `count` new tokens.

    The answer is exact if all randomness comes from `sampler.pick` and `sampler.toss`. Otherwise
    each case is run `samples` times. `target` and `draft` replace the toys with your tiny models.

    The cases are sized to the depth that the subject drafts. If they cannot reach that depth, or
    the samples are too few, or a drafter's ids do not fit, the result is inconclusive, and false.
    """
    arguments = {"drafter": drafter, "rule": rule, "decoder": decoder}
    given = [(kind, subject) for kind, subject in arguments.items() if subject is not None]
    if len(given) != 1:
        raise TypeError("Give audit exactly one of drafter, rule and decoder.")
    kind, subject = given[0]
    subjects.require_callable(kind, subject)
    samples = whole_number("samples", samples, minimum=100)
    small_cases = list(_small_cases(kind, target, draft))
    if isinstance(subject, Drafter):
        subjects.require_start(subject, small_cases[0])
    custom_case = small_cases[-1] if target else None  # it carries the caller's models

    with seeded_global_rngs(), progress_bar(len(small_cases), "Auditing", delay=2) as progress:

        def count_case() -> None:
            if progress.n >= len(small_cases):  # the number of deep cases is not known beforehand
                progress.set_description("Auditing deeper drafts", refresh=False)
                progress.total = 2 * progress.n
            progress.update()

        search = Search(kind, subject, samples, count_case)
        search.try_cases(small_cases)
        if kind != "rule":
            search.try_deep_cases(custom_case)
        acceptance, twin_acceptance = _acceptance_rates(search, custom_case)

    if kind == "drafter" and not search.stopped:
        _require_draft_tokens(search.modes_tested, drafts_when_sampling=acceptance is not None)
    depth_covered, depth_drafted = search.depths()
    return Audit(
        search.comparisons,
        acceptance,
        twin_acceptance,
        depth_covered,
        depth_drafted,
        search.vocabulary_mismatch,
        subject_kind=kind,
        keeps_state=search.keeps_state,
    )


def _small_cases(kind: str, target: Model | None, draft: Model | None) -> Iterable[Case]:
    undrafted_tokens = 1 if kind == "drafter" else 0  # the loop's prefill emits one, with no draft
    if target is None and draft is None:
        return cases.rule_cases() if kind == "rule" else cases.text_cases(undrafted_tokens)
    if kind == "rule" or target is None:
        raise ValueError("target= is for a drafter or a decoder, not a rule, and draft= needs it.")
    draft = target if draft is None else draft
    require_model("target", target)
    require_model("draft", draft)
    if target.vocab_size > MAX_VOCAB_SIZE:
        raise ValueError(
            f"{target.name} has {target.vocab_size} tokens, too many to enumerate every text. Use "
            f"a toy or a random model with at most {MAX_VOCAB_SIZE}."
        )
    if target.dtype.itemsize < 4:
        raise ValueError(f'Rounding in {target.dtype} looks like bias. Load with dtype="float32".')
    return cases.custom_cases(target, draft, undrafted_tokens)


def _require_draft_tokens(modes_tested: set[str], drafts_when_sampling: bool) -> None:
    """Greedy cases are enough only for a drafter that never drafts under sampling."""
    if "sampled" in modes_tested or ("greedy" in modes_tested and not drafts_when_sampling):
        return
    raise ValueError(
        "The drafter proposed no draft token in the small cases, so they tested nothing. Let it "
        "draft in a short text, or pass a tiny target= on which it does."
    )


def _acceptance_rates(
    search: Search, custom_case: Case | None
) -> tuple[float | None, float | None]:
    """With an imperfect draft, and with the target as its own draft (a twin).

    An error in these long runs is recorded as a counter-example.
    """
    if search.kind == "decoder" or search.vocabulary_mismatch or search.comparisons[-1].error:
        return None, None
    case = _long_sampled_case(custom_case)
    twin_case = replace(case, draft=case.target)
    try:
        acceptance = _acceptance_rate(search.kind, search.subject, case)
        twin_acceptance = _acceptance_rate(search.kind, search.subject, twin_case)
    except Exception as error:
        if not search.failed:
            search.record_error(case, error)
        return None, None
    return acceptance, twin_acceptance


def _long_sampled_case(case: Case | None) -> Case:
    """On the models of `case`, or else on toys."""
    if case is None:
        p = cases.random_table(4, order=2, seed=0)
        q = (p + cases.random_table(4, order=2, seed=1)) / 2
        case = Case(ToyModel(p), ToyModel(q), prompt=(0, 1), length=0)
    length = min(LONG_RUN, case.target.max_positions - len(case.prompt))
    return replace(case, length=length, settings=cases.SAMPLED)


def _acceptance_rate(kind: str, subject: Any, case: Case) -> float | None:
    if kind == "rule":
        samplers = (Sampler(temperature=1, seed=seed) for seed in range(RULE_TRIALS))
        trials = [subjects.run_rule(subject, case, sampler) for sampler in samplers]
        return sum(draft_token == emitted for draft_token, emitted in trials) / RULE_TRIALS
    drafter = RecordingDrafter(subjects.drafter_for(subject, case))  # raises VocabularyMismatch
    return subjects.run_drafter(drafter, case, Sampler(temperature=1, seed=0)).acceptance_rate
