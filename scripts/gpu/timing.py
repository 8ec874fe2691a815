"""Greedy decoding of the synthetic models, by this package and by transformers.

Each time is that of one whole call, by the wall clock, after warming up on the same lengths.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

import specdec_lab as sl
from scripts.gpu.synthetic import eagle_for
from specdec_lab import reference, theory
from specdec_lab.costs import measure_costs, time_passes
from specdec_lab.models.sources import Checkpoint

PROMPT_TOKENS = 32
NEW_TOKENS = 192
PROMPTS = 3
LARGEST_K = 7
EAGLE_K = 5
EAGER = "transformers, eager"
COMPILED = "transformers, static cache and torch.compile"
SPECULATING = "speculation on stock transformers"  # the next three
ASSISTED = "transformers, assisted generation"
REFERENCE_PLAIN = "reference.py, plain"
REFERENCE_DRAFT = "reference.py, draft"
REFERENCE_K = 3
LONG_CONTEXT = 2000

Decoder = Callable[[list[int]], list[int]]  # from a prompt to the new tokens


@dataclass
class Timing:
    """One decoder's speeds. The field names are keys of the results file."""

    tokens_a_second: list[float] = field(default_factory=list)  # for each prompt
    right_text: bool = True  # did it count upwards, as the synthetic target does?

    def add(self, decode: Decoder, prompt: list[int]) -> None:
        began = perf_counter()
        tokens = decode(prompt)
        self.tokens_a_second.append(len(tokens) / (perf_counter() - began))
        first = prompt[-1] + 1
        self.right_text &= tokens == list(range(first, first + NEW_TOKENS))

    def record(self) -> dict[str, Any]:
        return {"median": median(self.tokens_a_second), **vars(self)}


def time_ours(target_folder: Path, draft_folder: Path, alpha: float, device: str) -> dict[str, Any]:
    target = sl.load(target_folder, device=device)
    draft = sl.load(draft_folder, device=device)
    costs = measure_costs(target, draft, range(LARGEST_K + 1), repeats=20)
    k = max(1, theory.best_k(alpha, costs.c, costs.verify_cost, LARGEST_K))
    chain: dict[str, Any] = {"width": 1, "budget": EAGLE_K, "min_probability": 0}
    drafters = {
        "plain": None,
        "draft": sl.ModelDrafter(draft, k),
        "eagle": sl.EagleDrafter(target, EAGLE_K, weights=eagle_for(target), **chain),
    }
    all_runs: dict[str, list[sl.Run]] = {name: [] for name in drafters}

    def decode(name: str, prompt: list[int]) -> list[int]:
        run = sl.generate(target, prompt, drafter=drafters[name], max_new_tokens=NEW_TOKENS)
        all_runs[name].append(run)
        return run.tokens

    timings = _time_in_turns({name: partial(decode, name) for name in drafters}, warm_ups=2)
    runs = {}
    for name in drafters:
        timed_runs = all_runs[name][-PROMPTS:]  # without the warm-ups
        runs[name] = sl.Run([step for run in timed_runs for step in run.steps])
    (long_context_seconds,) = time_passes([(target, [1, k + 1])], repeats=10, context=LONG_CONTEXT)
    measured_alpha = runs["draft"].counts.alpha
    return {
        "timings": timings,
        "CUDA graphs": target.graphed and draft.graphed,
        "target": repr(target).removeprefix(f"{target.name}: "),
        "K": {"draft": k, "eagle": EAGLE_K},
        "acceptance": {name: runs[name].acceptance_rate for name in ("draft", "eagle")},
        "seconds drafting, as a share": {
            name: run.draft_seconds / run.seconds for name, run in runs.items()
        },
        "seconds for a draft step": costs.draft_seconds,
        "seconds for a target pass, by its tokens": costs.target_seconds,
        f"the same after {LONG_CONTEXT} tokens": long_context_seconds,
        "theory.speedup": theory.speedup(measured_alpha, k, costs.c, costs.verify_cost(k)),
    }


def time_peer(
    name: str, target: Path, draft: Path, device: str, dtype: torch.dtype, seconds: float | None
) -> dict[str, Any] | None:
    """Time transformers in a new process, so that its GPU memory is freed. None after `seconds`."""
    with get_context("spawn").Pool(1) as process:
        job = process.apply_async(PEERS[name], (target, draft, torch.device(device), dtype))
        job.wait(seconds)
        return job.get() if job.ready() else None


def time_eager(
    target_folder: Path, _: Path, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    target = Checkpoint(target_folder).module(device, dtype)
    return _time_in_turns({EAGER: partial(_generate, target)}, warm_ups=1)


def time_speculating(
    target_folder: Path, draft_folder: Path, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """Stock models, under transformers' `generate` and under the loop that the lessons build."""
    target = Checkpoint(target_folder).module(device, dtype)
    draft = Checkpoint(draft_folder).module(device, dtype)
    decoders: dict[str, Decoder] = {
        ASSISTED: partial(_generate, target, assistant_model=draft),
        REFERENCE_PLAIN: partial(reference.generate, target, max_new_tokens=NEW_TOKENS),
        REFERENCE_DRAFT: partial(
            reference.speculative_generate, target, draft, max_new_tokens=NEW_TOKENS, k=REFERENCE_K
        ),
    }
    return _time_in_turns(decoders, warm_ups=1)


def time_compiled(
    target_folder: Path, _: Path, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """With a static cache, `generate` compiles its one-token pass, and uses CUDA graphs."""
    target = Checkpoint(target_folder).module(device, dtype)
    decode = partial(_generate, target, cache_implementation="static")
    timings = _time_in_turns({COMPILED: decode}, warm_ups=2)
    if not hasattr(target, "_compiled_call"):
        raise RuntimeError(f"transformers does not compile on {device}")
    return timings


PEERS = {EAGER: time_eager, COMPILED: time_compiled, SPECULATING: time_speculating}


def _generate(model: Any, prompt: list[int], **options: Any) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    options |= {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()


def _time_in_turns(decoders: Mapping[str, Decoder], warm_ups: int) -> dict[str, dict[str, Any]]:
    """Time every decoder on one prompt before the next, so that noise affects them alike."""
    length = PROMPT_TOKENS + NEW_TOKENS
    starts = range(0, (warm_ups + PROMPTS) * length, length)
    prompts = [list(range(start, start + PROMPT_TOKENS)) for start in starts]
    for prompt in prompts[PROMPTS:]:  # the warm-ups
        for decode in decoders.values():
            decode(prompt)
    timings = {name: Timing() for name in decoders}
    for prompt in prompts[:PROMPTS]:
        for name, decode in decoders.items():
            timings[name].add(decode, prompt)
    return {name: timing.record() for name, timing in timings.items()}
