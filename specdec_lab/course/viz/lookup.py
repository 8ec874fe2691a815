"""Lesson 06: model-free drafters, run against a toy or a recording."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from specdec_lab.course.studies import RecordedTarget, load_survey
from specdec_lab.course.viz.explorer import Explorer, dropdown, slider
from specdec_lab.course.viz.tokens import run_html, run_summary, token_figure
from specdec_lab.drafters import make_drafter
from specdec_lab.generation import generate
from specdec_lab.models.base import Model
from specdec_lab.tools.plotting.style import Picture
from specdec_lab.trace import Run

Example = tuple[Model, Run, str]  # the target, its run, and a note on where the text came from


def toy_lookup_explorer(target: Model, prompt: str) -> Explorer:
    def make_example(method: str, k: int, temperature: float) -> Example:
        drafter = make_drafter(method, target, k=k)
        run = generate(
            target, prompt, drafter=drafter, max_new_tokens=36, temperature=temperature, seed=0
        )
        ceiling = 1.0
        if temperature > 0:
            probs = (target.score(target.encode(prompt)) / temperature).softmax(-1)
            ceiling = float(probs.amax(-1).mean())
        note = (
            f"One noisy sample. Exactly: the likeliest token has p = {ceiling:.0%} on average over "
            "the prompt, and no copied token does better."
        )
        return target, run, note

    controls = {
        "method": dropdown("method", ["ngram", "suffix", "lookahead"]),
        "k": slider("K", 3, 0, 8),
        "temperature": slider("temperature", 0.3, 0, 1.5, 0.1),
    }
    return _token_explorer(make_example, controls)


def lookup_explorer() -> Explorer:
    """Lookup drafters on a real model's recorded answers."""
    answers = {}  # by task and number, as in "code editing 2"
    task_counts = Counter[str]()
    for surveyed in load_survey():
        task_counts[surveyed.task] += 1
        answers[f"{surveyed.task} {task_counts[surveyed.task]}"] = surveyed

    def make_example(name: str, method: str, k: int) -> Example:
        target = RecordedTarget(answers[name])
        length = len(answers[name].answer)
        method, _, asked_again = method.partition(", ")
        drafter = make_drafter(method, target, k=k)
        if asked_again:  # a first run puts the answer in the store
            drafter = make_drafter(method, target, k=k, shared=True)
            generate(target, target.prompt, drafter=drafter, max_new_tokens=length)
        run = generate(target, target.prompt, drafter=drafter, max_new_tokens=length)
        return target, run, f"A recording of {target.name}, greedy."

    names = sorted(answers)
    controls = {
        "name": dropdown("answer", names, index=names.index("code editing 2")),
        "method": dropdown("method", ["ngram", "suffix", "suffix, asked again"]),
        "k": slider("K", 9, 0, 16),
    }
    return _token_explorer(make_example, controls)


def _token_explorer(make_example: Callable[..., Example], controls: dict[str, Any]) -> Explorer:
    def draw(**values: Any) -> str:
        target, run, source = make_example(**values)
        return run_html(run, target.spell, source)

    def draw_still(**values: Any) -> Picture:
        target, run, source = make_example(**values)
        title = f"{values['method']}, K = {values['k']}: {run_summary(run)}"
        return token_figure(run.steps, target.spell, title, note=source)

    return Explorer(draw, controls, draw_still)
