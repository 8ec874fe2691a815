"""`check(your_function)` tries an answer to an exercise, and says what is likely wrong with it."""

from collections.abc import Callable

from specdec_lab.course.exercises import (
    autoregressive,
    batching,
    better_verification,
    block_drafters,
    debugging,
    grammars,
    greedy,
    hierarchical,
    learned_drafters,
    lookahead,
    other_tokenizer,
    self_speculative,
    sequential_heads,
    stochastic,
    trees,
    when_it_pays,
    your_model,
)
from specdec_lab.course.exercises.exercise import Report

__all__ = ["check"]

LESSONS = (
    autoregressive,
    greedy,
    stochastic,
    self_speculative,
    hierarchical,
    lookahead,
    when_it_pays,
    trees,
    learned_drafters,
    batching,
    grammars,
    debugging,
    your_model,
    better_verification,
    other_tokenizer,
    sequential_heads,
    block_drafters,
)
EXERCISES = {name: exercise for lesson in LESSONS for name, exercise in lesson.EXERCISES.items()}


def check(answer: Callable) -> Report:
    """The function's name says which exercise it answers."""
    name = getattr(answer, "__name__", None)
    if name not in EXERCISES:
        raise ValueError(
            f"No exercise is called {name!r}. Keep the stub's name, and pass the function itself, "
            f"as in check(best_k). The exercises are: {', '.join(EXERCISES)}."
        )
    return EXERCISES[name].judge(answer)
