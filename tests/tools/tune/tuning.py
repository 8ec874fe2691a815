"""A short run of `tune`, and a setting to export."""

import specdec_lab as sl
from specdec_lab.tools.options import Sampling
from specdec_lab.tools.tune.engines import ENGINES, Setting
from specdec_lab.tools.tune.export import Export
from specdec_lab.tools.tune.plan import Plan

PROMPTS = [f"Prompt {n} is {'ab' * n}" for n in range(8)]


def tune(folders, *drafts, prompts=PROMPTS, **options):
    options = {"max_new_tokens": 24, "budget": 2000} | options
    paths = [getattr(folders, name) for name in drafts]
    return sl.tune(folders.target, prompts, drafts=paths, **options)


def exported(engine, target, draft, temperature=0.0, gpus=1, nodes=1, concurrency=1, tokens=12):
    plan = Plan(
        drafts=[draft] if draft else [],
        engine_name=engine,
        concurrency=concurrency,
        max_new_tokens=tokens,
        sampling=Sampling(temperature),
        card=None,
        gpus=gpus,
        nodes=nodes,
        budget=1,
        device=None,
        dtype=None,
    )
    setting = Setting(3, draft, None if draft else ENGINES[engine].lookups[0])
    return Export(plan, target, setting, 512, "float32").text(engine)
