"""Tiny models, with transformers' greedy text for each."""

from functools import cache

import specdec_lab as sl
from tests.tiny import noisy_copy, reference, tiny

LENGTH, REAL_PROMPT = 80, "The three primary colours are"
ARCHITECTURES = [
    ("llama", "fast", {}),
    ("llama", "transformers", {}),
    ("qwen2", "fast", {}),
    ("qwen2", "transformers", {}),
    ("qwen3", "fast", {}),
    ("qwen3", "transformers", {}),
    ("gpt2", "auto", {}),
    ("gpt_neo", "auto", {}),
    ("mistral", "auto", {"sliding_window": 4}),
    ("qwen2", "auto", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
]


@cache
def llama_pair():
    source = tiny()
    return source, sl.load(source), sl.load(noisy_copy(source))


@cache
def llama_reference(prompt, budget, **options):
    return reference(llama_pair()[0], list(prompt), budget, pad_token_id=0, **options)
