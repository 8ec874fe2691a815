"""A text to score, and how far a model's logits are from transformers'."""

import pytest
import torch

from specdec_lab.models.kernels import build
from tests.tiny import PROMPT, reference_logits

TEXT = [token % 64 for token in range(0, 330, 7)]
needs_panels = pytest.mark.skipif(not build.supported(), reason="needs AVX2 or NEON")


def score_in_chunks(model, size, text=TEXT):
    cache = model.new_cache()
    model.score(PROMPT, cache)
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    return torch.cat([model.score(chunk, cache) for chunk in chunks])


def relative_error(model, source):
    expected = reference_logits(source, PROMPT + TEXT)[len(PROMPT) :]
    return (score_in_chunks(model, 3) - expected).norm() / expected.norm()
