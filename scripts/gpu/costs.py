"""What a pass and a whole step cost on this card, for the shapes of the course's models and heads.

Costs do not depend on the weights' values, and acceptance does not depend on the hardware. So an
acceptance length counted anywhere, over a step's time here, gives that method's speed on this card.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import specdec_lab as sl
from scripts.gpu import synthetic
from specdec_lab.costs import CONTEXT, time_passes
from specdec_lab.heads.block import BlockConfig, BlockNetwork
from specdec_lab.heads.block_drafters import DFlashDrafter
from specdec_lab.heads.eagle3 import Eagle3Config, Eagle3Network, fused_layers
from specdec_lab.models.base import Model
from specdec_lab.tools.profiles import GPU_DRAFT, GPU_TARGET, LARGEST, MIDDLE, SMALLEST

SHAPE_KEYS = (*synthetic.SHAPE_KEYS, "num_key_value_heads")
SHAPES = {
    LARGEST: (2048, 8192, 24, 32, 32),
    MIDDLE: (960, 2560, 32, 15, 5),
    SMALLEST: (576, 1536, 30, 9, 3),
}
VOCABULARY = 49_152
CONTEXTS = (CONTEXT, 2000)
WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
DRAFT_LENGTHS = (1, 2, 3, 5, 7)
BATCH_SIZES = (4, 16, 64)
BATCH_K = 3
STEPS = 12  # timed, after WARM_UP_STEPS
WARM_UP_STEPS = 4  # the prefill, the drafter's own, and two in which graphs may be recorded
# The shapes of SpecForge's heads for Qwen3-4B, whose layers are like the target's.
PUBLISHED_DRAFT_VOCABULARY = 32_000
PUBLISHED_BLOCK_LAYERS = 5
PUBLISHED_BLOCK_SIZE = 16


def measure_all(target_folder: Path, draft_folder: Path, device: str) -> Iterator[tuple[str, Any]]:
    """Each target's name and costs. The folders are the synthetic pair's."""
    target = sl.load(target_folder, device=device)
    draft = sl.load(draft_folder, device=device)
    yield GPU_TARGET, {"draft": GPU_DRAFT, **measure(target, draft, published_heads(target))}
    dtype = target.dtype
    del target
    draft = random_model(SMALLEST, device, dtype)
    for name in LARGEST, MIDDLE:
        target = random_model(name, device, dtype)
        yield name, {"draft": SMALLEST, **measure(target, draft, course_heads(target))}


def random_model(name: str, device: str, dtype: torch.dtype) -> Model:
    sizes = dict(zip(SHAPE_KEYS, SHAPES[name], strict=True))
    config = LlamaConfig(**sizes, vocab_size=VOCABULARY, max_position_embeddings=8192)
    config.tie_word_embeddings = True
    config.eos_token_id = None
    with torch.device(device):
        module = LlamaForCausalLM._from_config(config, dtype=dtype)
    return sl.load(module.eval())


def course_heads(target: Model) -> dict[str, Any]:
    """Untrained heads of the shapes that `specdec-lab train` makes."""
    return {"eagle3": Eagle3Network.for_target(target), "dflash": BlockNetwork.for_target(target)}


def published_heads(target: Model) -> dict[str, Any]:
    """Untrained heads of the shapes that are published for the synthetic target's model."""
    config = synthetic.config_of(GPU_TARGET)
    keys = [*SHAPE_KEYS, "head_dim", "vocab_size", "max_position_embeddings"]
    layer = {key: getattr(config, key) for key in keys}
    depth = target.layer_count
    eagle3 = Eagle3Config(
        layer=layer | {"model_type": "llama"},
        hidden_layers=fused_layers(depth),
        target_hidden_size=config.hidden_size,
        draft_vocab_size=min(PUBLISHED_DRAFT_VOCABULARY, config.vocab_size),
        has_lm_head=True,
    )
    count = min(PUBLISHED_BLOCK_LAYERS, depth)
    dflash = BlockConfig(
        layer=layer | {"model_type": "qwen3", "num_hidden_layers": count},
        hidden_layers=tuple(index * depth // count for index in range(count)),
        target_hidden_size=config.hidden_size,
        block_size=PUBLISHED_BLOCK_SIZE,
        mask_token_id=0,
    )
    return {"eagle3": Eagle3Network(eagle3), "dflash": BlockNetwork(dflash)}


def measure(target: Model, draft: Model, heads: Mapping[str, Any]) -> dict[str, Any]:
    """Median seconds. A step has the drafting, the verification and all of the host's work."""
    passes = {}
    for context in CONTEXTS:
        of_target, of_draft = time_passes([(target, WIDTHS), (draft, WIDTHS[:4])], 5, context)
        passes[context] = {"target": of_target, "draft": of_draft}
    steps: dict[int, dict[str, float]] = {context: {} for context in CONTEXTS}
    for label, drafter in _drafters(target, draft, heads):
        for context in CONTEXTS:
            steps[context][label] = _step_seconds(target, drafter, context)
    batches = {
        size: {
            "plain": _batch_step_seconds(target, None, size),
            f"draft, K={BATCH_K}": _batch_step_seconds(
                target, sl.ModelDrafter(draft, BATCH_K), size
            ),
        }
        for size in BATCH_SIZES
    }
    return {
        "a pass, by context and tokens": passes,
        "a step, by context": steps,
        "a step, by batch size": batches,
    }


def _drafters(
    target: Model, draft: Model, heads: Mapping[str, Any]
) -> Iterator[tuple[str, sl.Drafter | None]]:
    """One at a time, since each holds a copy of its head."""
    yield "plain", None
    for k in DRAFT_LENGTHS:
        yield f"draft, K={k}", sl.ModelDrafter(draft, k)
    for k in DRAFT_LENGTHS:
        chain = {"width": 1, "budget": k, "min_probability": 0, "weights": heads["eagle3"]}
        yield f"eagle3, K={k}", sl.make_drafter("eagle3", target, k=k, **chain)
    block = DFlashDrafter(target, weights=heads["dflash"])
    yield f"dflash, K={block.k}", block


def _step_seconds(target: Model, drafter: sl.Drafter | None, context: int) -> float:
    count = WARM_UP_STEPS + STEPS
    room = count * PUBLISHED_BLOCK_SIZE  # so that the text's end never shortens a draft
    steps = sl.stream(target, [0] * context, drafter=drafter, max_new_tokens=room)
    return median(step.seconds for step in islice(steps, WARM_UP_STEPS, count))


def _batch_step_seconds(target: Model, drafter: sl.Drafter | None, size: int) -> float:
    tokens = (WARM_UP_STEPS + STEPS) * (1 + BATCH_K)
    prompts = [[0] * CONTEXT] * size
    first, *_ = sl.generate_batch(
        target, prompts, drafter=drafter, batch_size=size, max_new_tokens=tokens
    )
    return median(step.seconds for step in first.steps[WARM_UP_STEPS:][:STEPS])
