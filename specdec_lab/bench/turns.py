"""Several decodings of one prompt, a step at a time, so that a busy machine slows them alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specdec_lab.draft import Drafter
from specdec_lab.generation import stream
from specdec_lab.models.base import Model
from specdec_lab.models.prompts import Prompt
from specdec_lab.near_ties import compare_tokens
from specdec_lab.progress import up_to
from specdec_lab.trace import Run


def take_turns(
    target: Model,
    prompt: Prompt,
    drafters: Sequence[Drafter | None],
    abreast: bool = False,
    **options: Any,
) -> Iterator[list[Run]]:
    """Yield the runs as they grow. Each has its own clock, and the one behind steps next.

    Behind in time, as in a race; or with `abreast` in tokens, so all meet the same busy spells.
    """
    streams = [stream(target, prompt, drafter=drafter, **options) for drafter in drafters]
    runs, running = [Run([]) for _ in drafters], list(range(len(drafters)))
    while running:
        behind = min(running, key=lambda at: len(runs[at].tokens) if abreast else runs[at].seconds)
        if step := next(streams[behind], None):
            runs[behind].steps.append(step)
        else:
            running.remove(behind)
        yield runs


def run_in_turns(
    target: Model,
    prompt: Prompt,
    drafters: Sequence[Drafter | None],
    max_new_tokens: int,
    **options: Any,
) -> list[Run]:
    """One finished run for each drafter. None is plain decoding."""
    runs: list[Run] = []
    with up_to(max_new_tokens * len(drafters), "Tokens") as progress:
        options |= {"max_new_tokens": max_new_tokens, "abreast": True}
        for runs in take_turns(target, prompt, drafters, **options):
            progress.update(sum(len(run.tokens) for run in runs) - progress.n)
    return runs


def compare(
    target: Model,
    prompts: Sequence[Prompt],
    drafters: Mapping[str, Drafter],
    max_new_tokens: int,
    **options: Any,
) -> dict[str, list[Run]]:
    """Each drafter's greedy run on each prompt, and plain decoding's under "plain".

    It raises an error if a text differs from the plain one by more than a near-tie.
    """
    runs: dict[str, list[Run]] = {name: [] for name in ["plain", *drafters]}
    for prompt in map(target.encode, prompts):
        answers = run_in_turns(
            target, prompt, [None, *drafters.values()], max_new_tokens, **options
        )
        for own, run in zip(runs.values(), answers, strict=True):
            constrained = options.get("grammar") is not None
            compare_tokens(target, prompt, answers[0].tokens, run.tokens, constrained)
            own.append(run)
    return runs


def after_prefill(runs: Sequence[Run]) -> Run:
    """The steps of all these runs as one, without the target's passes over the prompts."""
    return Run([step for run in runs for step in run.steps[1:]])
