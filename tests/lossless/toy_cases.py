"""Three-token models, on which every text can be enumerated."""

import torch

import specdec_lab as sl
from tests.lossless.distributions import enumerated_distribution, target_distribution
from tests.tiny import reference_logits, tiny

PROMPT = [0, 1, 0, 1]
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 2},
    {"temperature": 1.3, "top_p": 0.8, "repetition_penalty": 1.5},
]


def toy(seed):
    table = torch.rand(3, 3, 3, generator=torch.Generator().manual_seed(seed)).double() + 0.1
    return sl.ToyModel(table / table.sum(-1, keepdim=True))


def module(seed, vocab_size=3, layers=1):
    return tiny(seed=seed, vocab_size=vocab_size, num_hidden_layers=layers, initializer_range=0.15)


def distribution_of(target, drafter, length=4, **settings):
    options = {"drafter": drafter, "max_new_tokens": length} | settings
    runs = []
    distribution = enumerated_distribution(
        lambda: runs.append(sl.generate(target, PROMPT, **options)) or runs[-1].tokens
    )
    assert any(run.tested for run in runs), "nothing was drafted, so this would prove nothing"
    return distribution


def toy_distribution(target, length=4, **settings):
    return target_distribution(
        lambda ids: target.table[ids[-2], ids[-1]].log(), PROMPT, length, **settings
    )


def module_distribution(source, length=4, **settings):
    return target_distribution(
        lambda ids: reference_logits(source, ids)[-1], PROMPT, length, **settings
    )


def sharp(seed):
    """Uneven enough for a grandchild to push out a sibling."""
    table = toy(seed).table ** 3
    return sl.ToyModel(table / table.sum(-1, keepdim=True))
