"""The methods, by name. Registering one here also enrols it in the losslessness tests."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from types import MappingProxyType
from typing import Any

from specdec_lab.draft import Drafter
from specdec_lab.drafters import hierarchical, self_draft
from specdec_lab.drafters.adaptive import AdaptiveDrafter
from specdec_lab.drafters.auto import AutoDrafter
from specdec_lab.drafters.dflash import DFlashDrafter
from specdec_lab.drafters.draft_model import ModelDrafter, lowest_k
from specdec_lab.drafters.dspark import DSparkDrafter
from specdec_lab.drafters.eagle import EagleDrafter
from specdec_lab.drafters.eagle3 import Eagle3Drafter
from specdec_lab.drafters.exact_match import ExactMatchDrafter
from specdec_lab.drafters.forced import ForcedDrafter
from specdec_lab.drafters.hierarchical import EscalatingDrafter, HierarchicalDrafter
from specdec_lab.drafters.intersection import IntersectionDrafter
from specdec_lab.drafters.lookahead import LookaheadDrafter
from specdec_lab.drafters.medusa import MedusaDrafter
from specdec_lab.drafters.mtp import MtpDrafter
from specdec_lab.drafters.ngram import NgramDrafter
from specdec_lab.drafters.self_draft import AdapterDrafter, SelfDrafter
from specdec_lab.drafters.suffix import SuffixDrafter
from specdec_lab.drafters.tree import TreeDrafter
from specdec_lab.models.base import Model, require_model
from specdec_lab.utils.checks import flag

__all__ = [
    "ANY_TOKENIZER",
    "METHODS",
    "NEED_A_DRAFT",
    "AdapterDrafter",
    "AdaptiveDrafter",
    "AutoDrafter",
    "EagleDrafter",
    "EscalatingDrafter",
    "ExactMatchDrafter",
    "ForcedDrafter",
    "HierarchicalDrafter",
    "IntersectionDrafter",
    "LookaheadDrafter",
    "MedusaDrafter",
    "ModelDrafter",
    "NgramDrafter",
    "SelfDrafter",
    "SuffixDrafter",
    "TreeDrafter",
    "make_drafter",
]


# Each is called as build(target, drafts, **options).
METHODS: Mapping[str, Callable[..., Drafter]] = MappingProxyType(
    {
        "draft": ModelDrafter.build,
        "self": self_draft.build,
        "hierarchical": hierarchical.build,
        "ngram": NgramDrafter.build,
        "suffix": SuffixDrafter.build,
        "lookahead": LookaheadDrafter.build,
        "adaptive": AdaptiveDrafter.build,
        "tree": TreeDrafter.build,
        "medusa": MedusaDrafter.build,
        "eagle": EagleDrafter.build,
        "auto": AutoDrafter.build,
        "exact_match": ExactMatchDrafter.build,
        "intersection": IntersectionDrafter.build,
        "eagle3": Eagle3Drafter.build,
        "mtp": MtpDrafter.build,
        "dflash": DFlashDrafter.build,
        "dspark": DSparkDrafter.build,
    }
)
ANY_TOKENIZER = ("exact_match", "intersection")  # their draft need not have the target's
NEED_A_DRAFT = ("draft", "hierarchical", "adaptive", "tree", *ANY_TOKENIZER)


def make_drafter(
    method: str,
    target: Model,
    *,
    drafts: Sequence[Model] = (),
    k: int | Sequence[int] | None = None,
    **options: Any,
) -> Drafter:
    """Make the drafter of one of `METHODS`.

    `drafts` go from smallest to largest, and `k`, the draft length, may be one number for each.
    A method takes the drafts that it needs. Each has its own `options` and default for `k`.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"Unknown method {method!r}. Choose from: {', '.join(METHODS)}.")
    require_model("target", target)
    if not isinstance(drafts, list | tuple):
        raise TypeError("drafts must be a list of models, as in drafts=[draft].")
    for draft in drafts:
        require_model("Each draft", draft)
    if k is not None:
        options["k"] = k if method == "hierarchical" else lowest_k(k)
    build = METHODS[method]
    defaults = _defaults(build)
    if unknown := options.keys() - defaults.keys():
        raise TypeError(
            f'The method "{method}" has no option {min(unknown)!r}. '
            f"Choose from: {', '.join(sorted(defaults))}."
        )
    for name, value in options.items():
        if isinstance(defaults[name], bool):
            flag(name, value)
    return build(target, drafts, **options)


def _defaults(build: Callable[..., Drafter]) -> dict[str, Any]:
    """The optional parameters of `build`. A class's `build` takes those of its constructor too."""
    drafter_class = getattr(build, "__self__", None)
    return {
        name: parameter.default
        for function in filter(None, (build, drafter_class))
        for name, parameter in signature(function).parameters.items()
        if parameter.default is not parameter.empty
    }
