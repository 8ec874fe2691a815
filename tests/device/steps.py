"""Count what a method's steps do on the stand-in."""

from dataclasses import replace

import specdec_lab as sl
from tests.tiny import PROMPT

VOCABULARY = 1000


def counted_steps(card, target, drafter, prompt=PROMPT, count=12, **options):
    """Each step after the draft's prefill, with its counts, once the graphs are recorded."""
    options |= {"drafter": drafter, "max_new_tokens": count, "seed": 0}
    for _ in range(2):  # `suffix` drafts differently once it has seen the answer
        sl.generate(target, prompt, **options)
    steps = []
    before = replace(card.counts)
    for step in sl.stream(target, prompt, **options):
        steps.append((step, card.counts - before))
        before = replace(card.counts)
    return steps[2:]
