"""One subject in one case: its output distribution against the target's."""

from typing import Any

from specdec_lab.draft import Tokens
from specdec_lab.sampling import Sampler
from specdec_lab.tools.audit import subjects
from specdec_lab.tools.audit.cases import Case, Distribution
from specdec_lab.tools.audit.coverage import CoverageCounter
from specdec_lab.tools.audit.distributions import Decode, exact_distribution, sampled_distribution
from specdec_lab.tools.audit.findings import Comparison
from specdec_lab.tools.audit.pinning import PinnedCase
from specdec_lab.tools.audit.scripted_uniforms import NotEnumerable

CONFIRMATION_RUNS = 40
MAX_PINNED_SCRIPTS = 2000  # pinned cases are many, so none may cost much more than sampling it


def compare(
    kind: str, subject: Any, case: Case, samples: int, modes_tested: set[str]
) -> Comparison:
    """Exact if the subject's random choices can be enumerated, or else from `samples` runs.

    Adds "greedy" or "sampled" to `modes_tested` if a drafter had a draft token verified.
    """
    counter = CoverageCounter(case)
    decode = subjects.decoder_for(kind, subject, case, modes_tested, counter.add_run)
    expected = case.target_distribution()
    samples_used = None
    try:
        try:
            found = _confirmed_distribution(decode, case, expected)
        except NotEnumerable:
            counter.clear()
            # Greedy decoding has one right text, so a single wrong one is proof.
            samples_used = samples // 100 if case.greedy else samples
            found = sampled_distribution(decode, case.settings, samples_used)
    except Exception as error:  # a crash on a small input is a counter-example too
        return Comparison.of_crash(case, expected, error)
    coverage = counter.coverage(sampled=samples_used is not None)
    return Comparison(case, expected, found, samples_used, coverage=coverage, runs=counter.runs)


def _confirmed_distribution(decode: Decode, case: Case, expected: Distribution) -> Distribution:
    """The exact distribution. If it looks biased, it must come out the same several times.

    A subject's own random numbers can go unnoticed for a few runs, and would look like bias.
    """
    if isinstance(case, PinnedCase):
        decode = _with_script_limit(decode)
    found = exact_distribution(decode, case.settings)
    if not case.greedy and Comparison(case, expected, found).differing():
        for _ in range(1 + CONFIRMATION_RUNS // len(found)):
            if exact_distribution(decode, case.settings) != found:
                raise NotEnumerable
    return found


def _with_script_limit(decode: Decode) -> Decode:
    """`decode`, but it raises NotEnumerable as soon as too many scripts are known to exist."""
    known_scripts: set[tuple[int, ...]] = set()

    def limited_decode(sampler: Sampler) -> Tokens:
        text = decode(sampler)
        for script in getattr(sampler, "untried", ()):
            known_scripts.add(tuple(option for option, _ in script))
        if len(known_scripts) > MAX_PINNED_SCRIPTS:
            raise NotEnumerable
        return text

    return limited_decode
