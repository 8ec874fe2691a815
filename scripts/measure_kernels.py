"""What a pass costs on the CPU kernels, and without them: `python -m scripts.measure_kernels`."""

from itertools import product
from statistics import median
from time import perf_counter
from unittest.mock import patch

import numpy as np
import torch

import specdec_lab as sl
from specdec_lab.costs import CONTEXT, time_passes
from specdec_lab.models.kernels import native
from specdec_lab.tools.profiles import LARGEST, MIDDLE, SMALLEST
from specdec_lab.tools.tables import markdown_table

WIDTHS = [1, 2, 4, 6, 8, 12, 16, 24]
PROMPT_LENGTHS = [100, 750]
REPEATS = 5
DRAFT_REPEATS = 200


def print_passes(models: dict[str, sl.Model]) -> None:
    timings = time_passes([(model, WIDTHS) for model in models.values()], REPEATS)
    rows = [
        [name, *(f"{1000 * each:.0f}" for each in seconds.values())]
        for name, seconds in zip(models, timings, strict=True)
    ]
    print(markdown_table(["ms, by tokens in the pass", *map(str, WIDTHS)], rows), end="\n\n")


def print_prefills(models: dict[str, sl.Model]) -> None:
    """Each model's speed over the first one's, as the median of ratios of adjacent timings."""
    rows = []
    for length in PROMPT_LENGTHS:
        seconds = np.zeros((REPEATS, len(models)))
        for repeat, (index, model) in product(range(REPEATS), enumerate(models.values())):
            began = perf_counter()
            model.score(list(range(length)), last=1)
            seconds[repeat, index] = perf_counter() - began
        ratios = np.median(seconds[:, :1] / seconds, axis=0)
        rows.append([length, *(f"{ratio:.2f}x" for ratio in ratios)])
    print(markdown_table(["prefill of", *models], rows), end="\n\n")


def print_draft_step(quantize: str) -> None:
    """Beside the time that torch takes to sum as many bytes, in huge pages like the weights'."""
    draft = sl.load(SMALLEST, device="cpu", quantize=quantize)
    same_size = torch.from_numpy(np.ones(draft.weight_bytes // 4, np.float32))
    cache = draft.new_cache()
    draft.score([0] * CONTEXT, cache)
    reads = []
    steps = []
    for _ in range(DRAFT_REPEATS):
        began = perf_counter()
        same_size.sum()
        reads.append(perf_counter() - began)
        began = perf_counter()
        draft.score([0], cache)
        steps.append(perf_counter() - began)
        cache.truncate(CONTEXT)
    step = 1000 * median(steps)
    read = 1000 * median(reads)
    print(
        f"A draft step in {quantize}: {step:.1f} ms, {step / read:.2f}x the {read:.1f} to read it"
    )


def main() -> None:
    formats = {"bfloat16": None, "int8": "int8", "int4": "int4"}
    targets = {
        f"1.7B, {name}": sl.load(LARGEST, device="cpu", quantize=quantize)
        for name, quantize in formats.items()
    }
    print_passes(targets)
    print_prefills(targets)
    targets.clear()
    with patch.object(native, "library", lambda: None):
        without_kernels = sl.load(MIDDLE, device="cpu")
    with_kernels = sl.load(MIDDLE, device="cpu")
    print_passes({"360M, bfloat16": with_kernels, "360M, without the kernels": without_kernels})
    print_draft_step("int8")
    print_draft_step("int4")


if __name__ == "__main__":
    main()
