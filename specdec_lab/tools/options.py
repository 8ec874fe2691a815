"""What `bench` and `tune` both take: sampling settings, and a reader's own drafter."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from inspect import Parameter, isabstract, signature
from pathlib import Path
from pkgutil import resolve_name

from specdec_lab.draft import Drafter
from specdec_lab.models.base import Model
from specdec_lab.sampling import Sampler


@dataclass(frozen=True)
class Sampling:
    """None is off."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.sampler()  # refuses bad values

    @classmethod
    def from_arguments(cls, args: Namespace) -> "Sampling":
        return cls(args.temperature, args.top_k, args.top_p, args.repetition_penalty, args.seed)

    def sampler(self) -> Sampler:
        """In a sampler, an option that is off has its neutral value, such as 1.0 for top_p."""
        return Sampler(**asdict(self))

    def enabled(self) -> dict[str, float]:
        """The options that are turned on, without the seed. 0 is off, except for top_p."""
        return {
            name: value
            for name, value in asdict(self).items()
            if name != "seed" and value is not None and (value != 0 or name == "top_p")
        }

    def __str__(self) -> str:
        if not self.temperature:
            return "greedy"
        return ", ".join(f"{name} {value}" for name, value in self.enabled().items())


DRAFT_ARGUMENTS = ("draft", "model", "drafts")


def is_own_drafter(name: str) -> bool:
    return ":" in name


@dataclass(frozen=True)
class OwnDrafter:
    """Its constructor may ask for `target`, `draft` (or `model`) and `drafts`, by those names."""

    drafter_class: type[Drafter]
    arguments: list[str]

    @classmethod
    def named(cls, name: str) -> "OwnDrafter":
        """The module is in the current folder, or installed. Importing it runs its code."""
        if str(Path.cwd()) not in sys.path:  # as `python -m` would have it
            sys.path.append(str(Path.cwd()))
        try:
            found = resolve_name(name.replace(".py:", ":"))
        except (ImportError, AttributeError, SyntaxError, ValueError) as error:
            raise ValueError(
                f"Cannot import {name} ({error}). For the class Mine in mine.py, in this folder, "
                "write mine:Mine."
            ) from error
        if not (isinstance(found, type) and issubclass(found, Drafter)) or isabstract(found):
            raise ValueError(f"{name} must be a subclass of specdec_lab.Drafter, with `propose`.")

        known = ("target", *DRAFT_ARGUMENTS)
        parameters = _constructor_parameters(found)
        for argument, parameter in parameters.items():
            if argument not in known and parameter.default is Parameter.empty:
                raise ValueError(
                    f"{name} needs the argument {argument!r}, and can be given only "
                    f"{', '.join(known)}. Give it a default."
                )
        return cls(found, [argument for argument in parameters if argument in known])

    @property
    def takes_a_draft(self) -> bool:
        return any(argument in DRAFT_ARGUMENTS for argument in self.arguments)

    def source_files(self) -> list[Path]:
        """Those of the class and of its bases."""
        modules = [sys.modules.get(each.__module__) for each in self.drafter_class.__mro__]
        return [Path(file) for each in modules if (file := getattr(each, "__file__", None))]

    def build(self, target: Model, drafts: Sequence[Model]) -> Drafter:
        if self.takes_a_draft and not drafts:
            raise ValueError(f"{self.drafter_class.__name__} needs a draft model. Give --draft.")
        draft = drafts[0] if drafts else None
        values = {"target": target, "draft": draft, "model": draft, "drafts": list(drafts)}
        return self.drafter_class(**{argument: values[argument] for argument in self.arguments})


def _constructor_parameters(drafter_class: type) -> dict[str, Parameter]:
    """A constructor that takes only `*args` and `**kwargs` hands them to its base class's."""
    for each in drafter_class.__mro__[:-1]:
        parameters = signature(each).parameters
        named = {
            name: parameter
            for name, parameter in parameters.items()
            if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        }
        if named or not parameters:
            return named
    return {}
