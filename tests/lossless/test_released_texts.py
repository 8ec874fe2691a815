"""A seed on a CPU gives the text that it gave in the first release, which wrote these."""

import pytest

import specdec_lab as sl
from specdec_lab.models.kernels.linear import Linear, quantize
from tests.tiny import PROMPT, linear_costs, noisy_copy, tiny
from tests.trained import NETWORKS, untrained

TEXTS = {
    "plain": [18, 23, 44, 54, 40, 63, 1, 36, 58, 47, 51, 11],
    "draft": [18, 54, 1, 3, 2, 24, 16, 20, 17, 11, 63, 63],
    "self": [18, 47, 52, 5, 39, 63, 25, 19, 44, 0, 15, 57],
    "hierarchical": [18, 0, 11, 30, 39, 18, 0, 16, 10, 48, 42, 0],
    "ngram": [18, 23, 44, 54, 40, 63, 1, 36, 58, 47, 51, 11],
    "suffix": [18, 23, 44, 54, 40, 63, 1, 36, 58, 47, 51, 11],
    "lookahead": [18, 23, 44, 54, 40, 63, 1, 36, 58, 47, 51, 11],
    "adaptive": [18, 23, 44, 18, 0, 23, 8, 48, 47, 52, 2, 8],
    "tree": [18, 23, 3, 4, 50, 63, 1, 54, 0, 63, 39, 63],
    "medusa": [18, 7, 0, 27, 40, 54, 54, 57, 6, 44, 49, 54],
    "eagle": [18, 27, 28, 13, 2, 54, 61, 26, 20, 11, 2, 2],
    "auto": [18, 30, 52, 15, 27, 6, 2, 8, 61, 0, 13, 22],
}


class ReleasedRounding(Linear):
    """A head's q, and so its text, follows its rounding, which now depends on the processor."""

    def _store(self, weight):
        integers, scales = quantize(weight)
        self.weight = integers * scales[:, None]


@pytest.mark.parametrize("name", TEXTS)
def test_a_seeded_text_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr("specdec_lab.heads.runner.usable_kernels", lambda *_: [ReleasedRounding])
    source = tiny()
    target, draft = sl.load(source), sl.load(noisy_copy(source, 0.02))
    options = {"costs": linear_costs()} if name in ("adaptive", "auto") else {}
    if name in NETWORKS:
        options = {"weights": untrained(name, target), "min_probability": 0}
    drafter = None if name == "plain" else sl.make_drafter(name, target, drafts=[draft], **options)
    settings = {"max_new_tokens": 12, "temperature": 0.9, "top_p": 0.95, "seed": 5}
    assert sl.generate(target, PROMPT * 2, drafter=drafter, **settings).tokens == TEXTS[name]
