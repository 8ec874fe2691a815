"""Drafters that propose as another engine would, so that its acceptance can be measured here."""

from dataclasses import replace

from specdec_lab.draft import Context, Draft, Drafter
from specdec_lab.drafters import make_drafter
from specdec_lab.drafters.common.head_drafter import HeadDrafter
from specdec_lab.drafters.dflash import DFlashDrafter
from specdec_lab.drafters.draft_model import ModelDrafter
from specdec_lab.drafters.networks.block_model import BlockModel
from specdec_lab.drafters.networks.head_model import HeadModel
from specdec_lab.drafters.ngram import NgramDrafter
from specdec_lab.drafters.suffix import SuffixDrafter
from specdec_lab.models.base import Model, Work
from specdec_lab.sampling import Sampler
from specdec_lab.tools.own_drafter import OwnDrafter, is_own_drafter
from specdec_lab.tools.tune.engines import Engine, Lookup, Setting


class GreedyDrafter(ModelDrafter):
    """Proposes the draft model's argmax, deterministically, even when the target samples."""

    def propose(self, context: Context) -> Work[Draft]:
        draft = yield from super().propose(replace(context, sampler=Sampler()))
        return Draft.chain(draft.tokens)


class EngineBlockDrafter(DFlashDrafter):
    """A whole chain of `k` from a head that is loaded already: its argmax, unless `sampled`."""

    def __init__(self, model: BlockModel, k: int, sampled: bool) -> None:
        self.model = model
        self.hidden_layers = model.hidden_layers
        self.k = self.budget = k
        self.is_chain = True
        self.sampled = sampled

    def propose(self, context: Context) -> Work[Draft]:
        if self.sampled:
            return (yield from super().propose(context))
        draft = yield from super().propose(replace(context, sampler=Sampler()))
        return Draft.chain(draft.tokens)


class EngineLookup(NgramDrafter):
    def __init__(self, lookup: Lookup, k: int) -> None:
        super().__init__(k, lookup.longest, lookup.shortest)
        self.lookup = lookup

    def propose(self, context: Context) -> Draft:
        if self.lookup.tapered:
            return super().propose(context)
        text = context.tokens
        self._index.update(text[:-1])
        _, match_ends = self._index.match(text)
        copied: tuple[int, ...] = ()
        if match_ends:
            start = match_ends[0] if self.lookup.earliest else match_ends[-1]
            copied = text[start : start + self.k]
        if self.lookup.padded:
            copied += text[-1:] * (self.k - len(copied))
        return Draft.chain(copied if len(copied) >= self.lookup.min_draft_tokens else ())


def engine_drafter(
    setting: Setting, engine: Engine, target: Model, drafts: dict[str, Model]
) -> Drafter:
    if setting.lookup:
        return EngineLookup(setting.lookup, setting.k)
    if setting.head:
        head = drafts[setting.head.name]
        if isinstance(head, BlockModel):
            return EngineBlockDrafter(head, setting.k, engine.samples_draft)
        assert isinstance(head, HeadModel)
        chain = HeadDrafter(head, setting.k, width=1, budget=setting.k, min_probability=0)
        chain.sampled = engine.samples_draft
        return chain
    models = [drafts[setting.draft]] if setting.draft else []
    if is_own_drafter(setting.method):
        return OwnDrafter.named(setting.method).build(target, models)
    if setting.other == "suffix":  # vLLM's keeps earlier answers, and by default ours does not
        return SuffixDrafter(setting.k, shared=not engine.runs_in_python)
    if setting.other:
        return make_drafter(setting.other, target, drafts=models, **setting.options)
    drafter_class = ModelDrafter if engine.samples_draft else GreedyDrafter
    return drafter_class(models[0], setting.k)
