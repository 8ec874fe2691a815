"""`check(your_function)` tries an answer to an exercise, and says what is likely wrong with it."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules

from specdec_lab.course.exercises.exercise import Report

# Each lesson's file has its exercises in a dict called EXERCISES.
_FILES = [import_module(f"{__name__}.{file.name}") for file in iter_modules(__path__)]
EXERCISES = {name: each for file in _FILES for name, each in getattr(file, "EXERCISES", {}).items()}


def check(answer: Callable) -> Report:
    """The function's name says which exercise it answers."""
    name = getattr(answer, "__name__", None)
    if name not in EXERCISES:
        raise ValueError(
            f"No exercise is called {name!r}. Keep the stub's name, and pass the function itself, "
            f"as in check(best_k). The exercises are: {', '.join(EXERCISES)}."
        )
    return EXERCISES[name].judge(answer)
