"""What `tune` tells besides its verdict: warnings, memory, and reasons for doubt."""

import torch

from specdec_lab.tools.tune.advice import Confirmation, Study
from specdec_lab.tools.tune.compatibility import ModelInfo
from specdec_lab.tools.tune.plan import Plan

FEW_TOKENS = 200  # an acceptance from fewer gets a warning


def notes_on_the_plan(plan: Plan, target: ModelInfo, device: torch.device) -> list[str]:
    notes = []
    engine = plan.engine
    if plan.card:
        cannot_run = not engine.runs_on(plan.card.name)
    else:
        is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
        cannot_run = engine.needs_ampere and is_old_gpu
    if cannot_run:
        notes.append(
            f"WARNING: {engine.title} has no kernels for GPUs before Ampere, such as the T4, and "
            "is unlikely to start on this one. Use vLLM or llama.cpp."
        )
    if target.mtp_layers and target.name not in plan.candidates:
        notes.append(
            f"The target's config lists {target.mtp_layers} multi-token prediction (MTP) layers of "
            "its own. They often beat a draft model. To try them, give the target as --head too."
        )
    return notes


def memory_note(plan: Plan, models: list[ModelInfo], max_length: int, free_gb: float) -> str:
    """`models` is the target, and then the drafts."""
    target, *drafts = models
    capacity_gb = plan.total_gpus * plan.card.memory_gb if plan.card else free_gb
    tokens = plan.concurrency * max_length
    target_gb = target.memory_gb(tokens, plan)
    note = f"Memory, in 16 bits: {target_gb:.1f} GB for the target and {tokens:,} cached tokens"
    for draft in drafts:
        note += f", {draft.memory_gb(tokens, plan):.1f} GB more for {draft.name}"
    if plan.card or plan.total_gpus == 1:
        note += f". {'The hardware has' if plan.card else 'Free here:'} {capacity_gb:.1f} GB"
        if target_gb > capacity_gb:
            note += ", which is TOO LITTLE: quantise, or lower the concurrency"
    return note + "."


def doubts(study: Study, check: Confirmation) -> list[str]:
    plan = study.plan
    notes = []
    if study.is_prediction and not plan.card:
        option = "--llama-server and --gguf" if plan.engine_name == "llama.cpp" else "--server"
        notes.append(
            f"{plan.engine.title} was not run. Acceptance carries over from our decoder, and costs "
            f"do not. To measure its own, give {option}."
        )
    elif plan.total_gpus > 1 and not (plan.card or study.engine_costs):
        notes.append("The timings are of one device here. For several, give --hardware.")
    if study.engine_costs and study.engine_costs.unpriced:
        notes.append(
            "Some draft tokens seemed free, however often they were timed, so they got our costs. "
            "Check that the plain server is set up like the other, and that the machine is idle."
        )
    if plan.servers and not plan.candidates:
        notes.append("The held-out figure is of the second server's lookup, at its own K.")
    if not (check.timed or plan.card):
        notes.append(
            f"No race was timed at a concurrency of {plan.concurrency}. That takes time, "
            "memory and, for more than one request, a model that the tuned decoder runs."
        )
    if min(check.counts.tokens, study.counts(check.setting).tokens) < FEW_TOKENS:
        notes.append("So few tokens make this rough. Give more prompts, or more time.")
    return notes
