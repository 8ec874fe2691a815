"""Speculative decoding, small enough to read. Start with `reference.py`, then `decode.py`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from specdec_lab.draft import Context, Draft, Drafter
from specdec_lab.generation import generate, generate_batch, stream, stream_batch
from specdec_lab.grammar import Grammar
from specdec_lab.models.base import Model
from specdec_lab.sampling import Sampler
from specdec_lab.trace import Run, Step, Verdict
from specdec_lab.verify_lossy import LossyRule

if TYPE_CHECKING:
    from specdec_lab.drafters import (
        METHODS,
        AdapterDrafter,
        AdaptiveDrafter,
        AutoDrafter,
        EagleDrafter,
        EscalatingDrafter,
        ExactMatchDrafter,
        ForcedDrafter,
        HierarchicalDrafter,
        IntersectionDrafter,
        LookaheadDrafter,
        MedusaDrafter,
        ModelDrafter,
        NgramDrafter,
        SelfDrafter,
        SuffixDrafter,
        TreeDrafter,
        make_drafter,
    )
    from specdec_lab.models.loading import load
    from specdec_lab.models.toy import ToyModel
    from specdec_lab.tools.audit.audit import audit
    from specdec_lab.tools.audit.findings import Audit
    from specdec_lab.tools.bench.benchmark import Benchmark, benchmark
    from specdec_lab.tools.export import export
    from specdec_lab.tools.train.command import train
    from specdec_lab.tools.tune.advice import Advice
    from specdec_lab.tools.tune.tune import tune

__all__ = [
    "METHODS",
    "AdapterDrafter",
    "AdaptiveDrafter",
    "Advice",
    "Audit",
    "AutoDrafter",
    "Benchmark",
    "Context",
    "Draft",
    "Drafter",
    "EagleDrafter",
    "EscalatingDrafter",
    "ExactMatchDrafter",
    "ForcedDrafter",
    "Grammar",
    "HierarchicalDrafter",
    "IntersectionDrafter",
    "LookaheadDrafter",
    "LossyRule",
    "MedusaDrafter",
    "Model",
    "ModelDrafter",
    "NgramDrafter",
    "Run",
    "Sampler",
    "SelfDrafter",
    "Step",
    "SuffixDrafter",
    "ToyModel",
    "TreeDrafter",
    "Verdict",
    "audit",
    "benchmark",
    "export",
    "generate",
    "generate_batch",
    "load",
    "make_drafter",
    "stream",
    "stream_batch",
    "train",
    "tune",
]

# Only the core is imported above. These, and the names in `drafters`, are imported on first use.
_MODULE_OF = {
    "Advice": "tools.tune.advice",
    "Audit": "tools.audit.findings",
    "Benchmark": "tools.bench.benchmark",
    "ToyModel": "models.toy",
    "audit": "tools.audit.audit",
    "benchmark": "tools.bench.benchmark",
    "export": "tools.export",
    "load": "models.loading",
    "train": "tools.train.command",
    "tune": "tools.tune.tune",
}


def __getattr__(name: str) -> Any:
    if name in __all__:
        module = import_module(f"{__name__}.{_MODULE_OF.get(name, 'drafters')}")
        return getattr(module, name)
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):  # as in `sl.theory`
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
