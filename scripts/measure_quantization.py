"""How far each weight format moves the target: `python -m scripts.measure_quantization`.

The text is the recorded survey's prompts and answers. It is scored as `llama-perplexity` scores
one. `--text FILE` only saves it, for that program. The two tokenizers split it a little
differently, so `--tokens FILE` takes the ids from that program's `--kl-divergence-base` file.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import specdec_lab as sl
from specdec_lab.course.recording import load_survey
from specdec_lab.tools.profiles import LARGEST
from specdec_lab.tools.tables import markdown_table
from specdec_lab.utils.files import require_new_file, write_atomically

WINDOW = 512  # tokens; only the second half of each window counts
WINDOWS = 6
SCORED = WINDOW // 2 - 1
BASE_HEADER_BYTES = 20  # what comes before the ids in llama.cpp's file
HEADER = ["weights", "against", "GB", "perplexity", "KL divergence", "top-1 agreement"]


def survey_text(model: sl.Model) -> str:
    return "\n\n".join(model.decode(each.prompt + each.answer) for each in load_survey())


def windows_of(ids: list[int]) -> Tensor:
    return torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)


def divergences(ours: Tensor, reference: Tensor) -> Tensor:
    """The KL divergence (tokens,) between log probabilities (tokens, vocab)."""
    return (reference.exp() * (reference - ours)).sum(-1)


def log_probs(model: sl.Model, windows: Tensor) -> Tensor:
    """(scored tokens, vocab), for `windows` (WINDOWS, WINDOW)."""
    logits = [model.score(window[:-1].tolist(), last=SCORED) for window in windows]
    return torch.cat(logits).log_softmax(-1)


def compare(ours: Tensor, reference: Tensor, next_tokens: Tensor) -> list[str]:
    """Perplexity, and the mean KL divergence and top-1 agreement with their standard errors."""
    perplexity = (-ours.gather(1, next_tokens[:, None]).mean()).exp()
    by_token = divergences(ours, reference)
    agreements = (ours.argmax(-1) == reference.argmax(-1)).float()
    root_count = len(ours) ** 0.5
    return [
        f"{perplexity:.3f}",
        f"{by_token.mean():.3g} ± {by_token.std() / root_count:.1g}",
        f"{agreements.mean():.1%} ± {agreements.std() / root_count:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--tokens", type=Path, metavar="FILE")
    args = parser.parse_args()

    target = sl.load(LARGEST, device="cpu", dtype="bfloat16")
    text = survey_text(target)
    if args.text:
        require_new_file(args.text, option="--text")
        write_atomically(args.text, text)
        return
    ids = target.encode(text, chat=False)
    if args.tokens:
        ids = np.fromfile(
            args.tokens, np.int32, WINDOWS * WINDOW, offset=BASE_HEADER_BYTES
        ).tolist()
    windows = windows_of(ids)
    next_tokens = windows[:, WINDOW // 2 + 1 :].flatten()
    unquantised = log_probs(target, windows)

    rows = []
    for quantize in "int8", "int4":
        model = sl.load(LARGEST, device="cpu", dtype="bfloat16", quantize=quantize)
        figures = compare(log_probs(model, windows), unquantised, next_tokens)
        rows.append([quantize, "bfloat16", f"{model.weight_bytes / 1e9:.2f}", *figures])
    model = sl.load(LARGEST, device="cpu", dtype="float32", backend="transformers")
    figures = compare(unquantised, log_probs(model, windows), next_tokens)
    rows.append(
        ["bfloat16", "transformers in float32", f"{target.weight_bytes / 1e9:.2f}", *figures]
    )
    print(markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()
