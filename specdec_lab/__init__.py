"""Speculative decoding, small enough to read. Start with `decode.py`, then `verify.py`."""

from specdec_lab.auditing.audit import audit
from specdec_lab.auditing.findings import Audit
from specdec_lab.batch_generation import generate_batch, stream_batch
from specdec_lab.draft import Context, Draft, Drafter
from specdec_lab.drafters import METHODS, make_drafter
from specdec_lab.drafters.adaptive import AdaptiveDrafter
from specdec_lab.drafters.auto import AutoDrafter
from specdec_lab.drafters.draft_model import ModelDrafter
from specdec_lab.drafters.eagle import EagleDrafter
from specdec_lab.drafters.forced import ForcedDrafter
from specdec_lab.drafters.hierarchical import EscalatingDrafter, HierarchicalDrafter
from specdec_lab.drafters.lookahead import LookaheadDrafter
from specdec_lab.drafters.medusa import MedusaDrafter
from specdec_lab.drafters.ngram import NgramDrafter
from specdec_lab.drafters.self_draft import AdapterDrafter, SelfDrafter
from specdec_lab.drafters.suffix import SuffixDrafter
from specdec_lab.drafters.tree import TreeDrafter
from specdec_lab.generation import generate, stream
from specdec_lab.grammar import Grammar
from specdec_lab.models.base import Model
from specdec_lab.models.loading import load
from specdec_lab.models.toy import ToyModel
from specdec_lab.sampling import Sampler
from specdec_lab.trace import Run, Step, Verdict
from specdec_lab.tuning.advice import Advice
from specdec_lab.tuning.tune import tune

__all__ = [
    "METHODS",
    "AdapterDrafter",
    "AdaptiveDrafter",
    "Advice",
    "Audit",
    "AutoDrafter",
    "Context",
    "Draft",
    "Drafter",
    "EagleDrafter",
    "EscalatingDrafter",
    "ForcedDrafter",
    "Grammar",
    "HierarchicalDrafter",
    "LookaheadDrafter",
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
    "generate",
    "generate_batch",
    "load",
    "make_drafter",
    "stream",
    "stream_batch",
    "tune",
]
