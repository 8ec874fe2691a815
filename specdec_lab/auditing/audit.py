"""Try a subject on one small world after another, until its law differs from the target's."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from specdec_lab.auditing import cases, subjects
from specdec_lab.auditing.cases import Case
from specdec_lab.auditing.findings import Audit, Comparison
from specdec_lab.auditing.laws import NotEnumerable, exact_law, sampled_law, seeded_generators
from specdec_lab.checks import whole_number
from specdec_lab.draft import Drafter
from specdec_lab.models.base import Model, require_model
from specdec_lab.models.toy import ToyModel
from specdec_lab.progress import up_to
from specdec_lab.sampling import Sampler

LARGEST_VOCABULARY, CONFIRMATIONS, LONG_RUN = 8, 40, 600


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
    `rule(p, q, guess, sampler)` returns the token to emit, given a guess that was drawn from q.
    `decoder(target, draft, prompt, count, sampler)` returns up to `count` new tokens.

    The answer is exact if all chance comes from `sampler.pick` and `sampler.toss`. Otherwise each
    case is run `samples` times. `target` and `draft` replace the toys with tiny models of your own.
    """
    given = {"drafter": drafter, "rule": rule, "decoder": decoder}
    kinds = [kind for kind, subject in given.items() if subject is not None]
    if len(kinds) != 1:
        raise TypeError("Give audit exactly one of drafter, rule and decoder.")
    kind, subject = kinds[0], given[kinds[0]]
    subjects.require_callable(kind, subject)
    samples = whole_number("samples", samples, minimum=100)
    worlds = list(_cases(kind, target, draft))

    if isinstance(subject, Drafter):
        subjects.require_start(subject, worlds[0])

    comparisons: list[Comparison] = []
    tested: set[str] = set()  # "greedy" and "sampled", once a guess has been judged that way
    rates: list[float | None] = [None, None]
    with seeded_generators(), up_to(len(worlds), "Auditing", delay=2) as progress:
        for case in worlds:
            comparisons.append(compare(kind, subject, case, samples, tested))
            progress.update()
            if comparisons[-1].differing():
                break
        passed = not comparisons[-1].differing()
        if kind != "decoder" and not comparisons[-1].error:
            fair = _fair_case(worlds[-1] if target else None)
            try:
                twin = replace(fair, draft=fair.target)
                rates = [_acceptance(kind, subject, each) for each in (fair, twin)]
            except Exception as error:
                if passed:
                    return Audit([*comparisons, Comparison(fair, {}, {}, error=repr(error))])
    needed = "greedy" if rates[0] is None else "sampled"  # it may never guess under sampling
    if kind == "drafter" and passed and not tested & {needed, "sampled"}:
        raise ValueError(
            "The drafter made no guess in the small cases, so they tested nothing. Let it guess in "
            "a short text, or pass a tiny target= on which it does."
        )
    return Audit(comparisons, *rates)


def compare(kind: str, subject: Any, case: Case, samples: int, tested: set[str]) -> Comparison:
    decode, expected = subjects.decoder_for(kind, subject, case, tested), case.law()
    greedy = not case.settings.get("temperature")
    try:
        try:
            exact = Comparison(case, expected, exact_law(decode, case.settings))
            # Random numbers of its own can go unnoticed for a few runs, and would look like bias.
            checks = (
                1 + CONFIRMATIONS // len(exact.found) if exact.differing() and not greedy else 0
            )
            if any(exact_law(decode, case.settings) != exact.found for _ in range(checks)):
                raise NotEnumerable
            return exact
        except NotEnumerable:
            count = samples // 100 if greedy else samples  # there, one wrong text is enough
            return Comparison(case, expected, sampled_law(decode, case.settings, count), count)
    except Exception as error:  # failing on a small input is a finding too
        return Comparison(case, expected, {}, error=repr(error))


def _cases(kind: str, target: Model | None, draft: Model | None) -> Iterable[Case]:
    unguessed = int(kind == "drafter")  # the loop reads the prompt in a pass of its own
    if target is None and draft is None:
        return cases.rule_cases() if kind == "rule" else cases.text_cases(unguessed)
    if kind == "rule" or target is None:
        raise ValueError("target= is for a drafter or a decoder, not a rule, and draft= needs it.")
    draft = target if draft is None else draft
    require_model("target", target)
    require_model("draft", draft)
    if target.vocab_size > LARGEST_VOCABULARY:
        raise ValueError(
            f"{target.name} has {target.vocab_size} tokens, too many to follow every text. Use a "
            f"toy or a random model with at most {LARGEST_VOCABULARY}."
        )
    if target.dtype.itemsize < 4:
        raise ValueError(f'Rounding in {target.dtype} looks like bias. Load with dtype="float32".')
    return cases.cases_on(target, draft, unguessed)


def _fair_case(own: Case | None) -> Case:
    """A long sampled run, on the caller's `own` models if there are any."""
    p = cases.table(4, 2, 0)
    case = own or Case(ToyModel(p), ToyModel((p + cases.table(4, 2, 1)) / 2), (0, 1), 0)
    length = min(LONG_RUN, case.target.max_positions - len(case.prompt))
    return replace(case, length=length, settings=cases.SAMPLED)


def _acceptance(kind: str, subject: Any, case: Case) -> float | None:
    if kind == "rule":
        pairs = [subjects.run_rule(subject, case, Sampler(1, seed=seed)) for seed in range(1000)]
        return sum(guess == token for guess, token in pairs) / len(pairs)
    drafter = subjects.drafter_for(subject, case)
    return subjects.run_drafter(drafter, case, Sampler(1, seed=0)).acceptance_rate
